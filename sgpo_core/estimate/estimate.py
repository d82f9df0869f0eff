"""The estimate as one JSON object."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from sgpo_core.config.plan import PlanSettings
from sgpo_core.config.settings import Settings
from sgpo_core.config.train import BASELINE_FREE
from sgpo_core.errors import InputError
from sgpo_core.estimate.cluster import Cluster
from sgpo_core.estimate.forecast import Forecast, forecast
from sgpo_core.estimate.layout import Parallelism, model_obstacle, obstacles, overrides, recipe_layout
from sgpo_core.estimate.roofline import Part
from sgpo_core.estimate.search import leanest, rank_layouts, remedies
from sgpo_core.estimate.spare_memory import with_spare_memory
from sgpo_core.estimate.workload import Evidence, Models, Planner, Workload, build_workload, supervised

# A smaller gain than this is no reason to change a recipe.
_WORTH_CHANGING = 0.02


@dataclass(frozen=True)
class Question:
    settings: Settings
    models: Models
    evidence: Evidence
    planner: Planner
    cluster: Cluster


def answer(question: Question, search: bool) -> dict[str, Any]:
    """For the recipe's own layout. `search` adds the other layouts."""
    settings, cluster, policy = question.settings, question.cluster, question.models.policy
    workload = build_workload(settings, question.models, question.evidence, question.planner)
    if not workload.phases:
        raise InputError("No problem is learnable under these plan settings, so there is no training to estimate.")
    layout = recipe_layout(settings, cluster, policy.kv_heads)
    if layout.samplers % layout.sampler_tensor or policy.kv_heads % layout.sampler_tensor:
        raise InputError(
            f"resources.tensor_parallel = {layout.sampler_tensor} must divide both the {layout.samplers} devices "
            f"and the model's {policy.kv_heads} key and value heads."
        )
    if obstacle := model_obstacle(layout, question.models):
        raise InputError(f"{obstacle}.")
    own = forecast(workload, with_spare_memory(layout, settings, workload, cluster), cluster)
    parts = {name: sum((s.parts.get(name, Part()) for s in own.stages), Part()) for name in own.phases[0].parts}
    part = max(parts, key=lambda name: parts[name].seconds)
    cause = max(parts[part].causes, key=parts[part].causes.__getitem__)
    result = {
        "model": settings.model,
        "parameters": policy.parameters,
        "trained_parameters": question.models.trained_parameters,
        "cluster": asdict(cluster),
        **_layout_row(own, question),
        "flops": _flops(own),
        "memory": own.memory.parts,
        "stages": [
            {"name": s.name, "steps": s.steps, "rollouts": round(s.rollouts), "depth": s.depth}
            | {"decode_passes": round(s.parts["generation"].passes)}
            | {"flops": {"paper": s.paper_flops, "executed": s.flops}}
            | _time(s.seconds, cluster)
            for s in own.stages
        ],
        "parts": [
            {"name": name, "work": each.work, "depth": each.depth, "seconds": each.seconds}
            | {"memory": getattr(own.memory, name, None), "causes": each.causes}
            for name, each in parts.items()
        ],
        "bottleneck": {"part": part, "cause": cause, "share": parts[part].seconds / own.seconds},
        "methods": [_method_row(name, each, own.layout, layout, cluster) for name, each in _methods(question).items()],
    }
    return result | (_advice(workload, layout, own, question) if search else {})


def _methods(question: Question) -> dict[str, Workload]:
    settings, models = question.settings, question.models
    objective = settings.train.objective if settings.train.objective not in BASELINE_FREE else "dapo"
    uniform = PlanSettings(strategy="grpo", epochs=settings.plan.epochs, group_size=max(2, settings.plan.group_size))

    def workload(plan: PlanSettings, objective: str) -> Workload:
        changed = settings.model_copy(
            update={"plan": plan, "train": settings.train.model_copy(update={"objective": objective})}
        )
        critic = (models.critic or models.policy) if objective == "ppo" else None
        return build_workload(changed, replace(models, critic=critic), question.evidence, question.planner)

    grpo = workload(uniform, objective)
    methods = {
        "sgpo": workload(settings.plan.model_copy(update={"strategy": "sgpo"}), objective),
        "grpo": grpo,
        "dapo": workload(
            uniform.model_copy(update={"strategy": "dapo", "max_rounds": settings.plan.max_rounds}), objective
        ),
        "ppo": workload(uniform, "ppo"),
        "sft": supervised(grpo),
    }
    return {name: replace(each, evaluations=()) for name, each in methods.items()}


def _method_row(
    name: str, workload: Workload, layout: Parallelism, written: Parallelism, cluster: Cluster
) -> dict[str, Any]:
    """All methods get the same layout, but for one that leaves no memory to spare."""
    found = forecast(workload, layout, cluster)
    if found.memory.short:
        found = forecast(workload, written, cluster)
    counts = {"steps": sum(s.steps for s in found.stages), "rollouts": round(sum(s.rollouts for s in found.stages))}
    memory = {"peak_memory": found.memory.peak, "fits": not found.memory.short}
    return {"method": name, **counts, "flops": _flops(found), **_time(found.seconds, cluster), **memory}


def _advice(workload: Workload, written: Parallelism, own: Forecast, question: Question) -> dict[str, Any]:
    """`written` is the recipe's layout before any spare memory is spent."""
    cluster = question.cluster
    ranked = rank_layouts(workload, written, cluster)
    lean = forecast(workload, leanest(workload, written, cluster), cluster)
    best = next(
        (each for each in (*ranked, lean) if not (each.memory.short or obstacles(each.layout, workload.models))), None
    )
    usable = not own.memory.short and not obstacles(own.layout, workload.models)
    if usable and (best is None or best.seconds > (1 - _WORTH_CHANGING) * own.seconds):
        best = own
    advice: dict[str, Any] = {"layouts": [_layout_row(found, question) for found in ranked], "best": None}
    if best:
        changes = overrides(best.layout, own.layout, question.settings, cluster)
        return advice | {"best": _layout_row(best, question) | {"settings": changes}}
    memory = lean.memory
    if not memory.short:
        return advice
    largest = max((name for name in memory.parts if "host" not in name), key=memory.parts.__getitem__)
    shortfall = {"bytes": memory.short, "largest": largest, "changes": remedies(workload, written, cluster)}
    return advice | {"shortfall": shortfall}


def _layout_row(found: Forecast, question: Question) -> dict[str, Any]:
    cluster, lacking = question.cluster, obstacles(found.layout, question.models)
    return {
        "layout": asdict(found.layout) | {"name": str(found.layout), "techniques": found.layout.techniques},
        **_time(found.seconds, cluster),
        "peak_memory": found.memory.peak,
        "fits": not found.memory.short,
        "runnable": not lacking,
        "needs": lacking,
    }


def _time(seconds: float, cluster: Cluster) -> dict[str, float]:
    return {"seconds": seconds, "gpu_hours": seconds * cluster.devices * cluster.device.is_gpu / 3600}


def _flops(found: Forecast) -> dict[str, float]:
    """As a run's ledger counts them: profiling and training, without evaluation."""
    method = [found.profile, *found.phases]
    return {
        "paper": sum(stage.paper_flops for stage in method),
        "paper_profile": found.profile.paper_flops,
        "executed": sum(stage.flops for stage in method),
    }
