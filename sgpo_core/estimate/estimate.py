"""The estimate as one JSON object."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

from sgpo_core.config.plan import PlanSettings
from sgpo_core.config.settings import Settings
from sgpo_core.config.strategies import STRATEGIES
from sgpo_core.config.train import BASELINE_FREE
from sgpo_core.cores import usable_cores
from sgpo_core.errors import InputError
from sgpo_core.estimate.architecture import Architecture
from sgpo_core.estimate.cluster import COMPUTE_SHARE, Cluster, cpu_cluster, preset_for
from sgpo_core.estimate.evidence import Evidence
from sgpo_core.estimate.forecast import Forecast, forecast
from sgpo_core.estimate.layout import Parallelism, model_obstacle, obstacles, overrides, recipe_layout
from sgpo_core.estimate.lengths import Lengths
from sgpo_core.estimate.published import EXTREME_ANSWER_SHARES
from sgpo_core.estimate.roofline import Part
from sgpo_core.estimate.search import LORA, leanest, rank_layouts, remedies, with_lora
from sgpo_core.estimate.workload import Models, Workload, build_workload, supervised

ERRORS = {"dense": (0.8, 1.3), "experts": (0.8, 1.6), "cpu": (0.5, 2.0)}
"""The least and the most that a run takes, over its estimate. They span the rows of benchmarks/estimate.py."""
# A smaller gain than this is no reason to change a recipe.
_WORTH_CHANGING = 0.02


@dataclass(frozen=True)
class Question:
    settings: Settings
    models: Models
    evidence: Evidence
    cluster: Cluster
    price: float | None = None
    """Of a GPU-hour, in any currency."""


def answer(question: Question, search: bool) -> dict[str, Any]:
    """For the recipe's own layout. `search` adds the other layouts."""
    settings, policy, answers = question.settings, question.models.policy, question.evidence.answers
    workload = build_workload(settings, question.models, question.evidence)
    if not workload.phases:
        raise InputError("No problem is learnable under these plan settings, so there is no training to estimate.")
    layout = recipe_layout(settings, question.cluster, policy.kv_heads)
    layout = layout if policy.is_packed else replace(layout, draft_tokens=0)
    if obstacle := model_obstacle(layout, question.models):
        raise InputError(f"{obstacle}.")
    if not (question.cluster.gpus or layout.shares_devices):
        question = replace(question, cluster=cpu_cluster(layout.learners + layout.samplers, usable_cores()))
    own = forecast(workload, layout, question.cluster)
    parts = {name: sum((s.parts.get(name, Part()) for s in own.stages), Part()) for name in own.phases[0].parts}
    part = max(parts, key=lambda name: parts[name].seconds)
    cause = max(parts[part].causes, key=parts[part].causes.__getitem__)
    result = {
        "model": settings.model,
        "parameters": policy.parameters,
        "trained_parameters": question.models.trained_parameters,
        "cluster": asdict(question.cluster),
        **_layout_row(own, question),
        "range": [_time(seconds, question) for seconds in _range(workload, own, question)],
        "answers": {"mean": answers.lengths.mean, "source": answers.source},
        "tokens_per_pass": _tokens_per_pass(question.evidence, layout),
        "stage_seconds": own.stage_seconds,
        "step_seconds": own.stage_seconds["train"] / sum(phase.steps for phase in own.phases),
        "flops": _flops(own),
        "memory": own.memory.parts,
        "stages": [
            {"name": s.name, "steps": s.steps, "rollouts": round(s.rollouts), "depth": s.depth}
            | {"decode_passes": round(s.parts["generation"].passes)}
            | {"flops": {"paper": s.paper_flops, "executed": s.flops}}
            | _time(s.seconds, question)
            for s in own.stages
        ],
        "parts": [
            {"name": name, "work": each.work, "depth": each.depth, "seconds": each.seconds}
            | {"memory": getattr(own.memory, name, None), "causes": each.causes}
            for name, each in parts.items()
        ],
        "bottleneck": {"part": part, "cause": cause, "share": parts[part].seconds / own.seconds},
        "methods": [_method_row(*each, layout, question) for each in _methods(workload, question).items()],
    }
    return result | (_advice(workload, own, question) if search else {})


def assumptions(settings: Settings, cluster: Cluster) -> Iterator[str]:
    if settings.environment.has_episodes:
        yield "An episode is taken for one answer, which leaves out further prompts and the tools' time."
    if any(source.weight != 1 for source in settings.data.train_sources()):
        yield "The sources' weights are left out: each problem counts once in an epoch."
    if settings.plan.is_users:
        yield "Your strategy is not run. It is taken to give every problem plan.group_size rollouts."
    if budgets := settings.train.changed("max_flops", "max_hours"):
        yield f"The whole plan is estimated, though train.{budgets[0]} may end the run sooner."
    if cluster.gpus:
        peak = f"{COMPUTE_SHARE:.0%} of an {preset_for(cluster.device.name).name}'s peak FLOPs"
        yield f"A GPU is taken to reach {peak}, as other trainers do on H100s. No run of sgpo has been timed on one."
    yield "Lengths and pass rates stay as they start. Downloads are not timed."


def _tokens_per_pass(evidence: Evidence, layout: Parallelism) -> dict[str, float]:
    """Of the slowest answers in a small batch, at a problem's first visit and at a later one."""
    gains = evidence.draft_gains._asdict()
    return {name: layout.tokens_per_pass(own, layout.draft_tokens) for name, own in gains.items()}


def _range(workload: Workload, own: Forecast, question: Question) -> list[float]:
    """In seconds. It allows for the devices' speed, and for lengths that were not measured on these problems."""
    limit, ends = question.settings.sampling.max_tokens, [own.seconds]
    for share in () if question.evidence.answers.is_certain else EXTREME_ANSWER_SHARES:
        other = workload.with_answers(Lengths.assumed(share * limit, limit))
        ends.append(forecast(other, own.layout, question.cluster).seconds)
    kind = "cpu" if not question.cluster.gpus else "experts" if question.models.policy.experts else "dense"
    return [min(ends) * ERRORS[kind][0], max(ends) * ERRORS[kind][1]]


def _methods(planned: Workload, question: Question) -> dict[str, Workload]:
    """The recipe's strategy as it is set, and the others with their defaults."""
    settings, models = question.settings, question.models

    def workload(strategy: str, critic: Architecture | None = None) -> Workload:
        plan = PlanSettings(strategy=strategy, epochs=settings.plan.epochs)
        usual = "dapo" if settings.train.objective in BASELINE_FREE else settings.train.objective
        train = settings.train.model_copy(
            update={"objective": "ppo" if critic else "rft" if plan.method.imitates else usual}
        )
        changed = settings.model_copy(update={"plan": plan, "train": train})
        return build_workload(changed, replace(models, critic=critic), question.evidence)

    methods = {name: planned if name == settings.plan.strategy else workload(name) for name in STRATEGIES}
    return methods | {"ppo": workload("grpo", models.critic or models.policy), "sft": supervised(methods["grpo"])}


def _method_row(name: str, workload: Workload, layout: Parallelism, question: Question) -> dict[str, Any]:
    found = forecast(replace(workload, evaluations=()), layout, question.cluster)
    counts = {"steps": sum(s.steps for s in found.stages), "rollouts": round(sum(s.rollouts for s in found.stages))}
    return {"method": name, **counts, "flops": _flops(found), **_outcome(found, question)}


def _advice(workload: Workload, own: Forecast, question: Question) -> dict[str, Any]:
    cluster = question.cluster

    def best_of(workload: Workload, own: Forecast, ranked: list[Forecast], *settings: str) -> dict[str, Any] | None:
        lean, models = forecast(workload, leanest(workload, own.layout, cluster), cluster), workload.models
        usable = [each for each in (own, *ranked, lean) if not (each.memory.short or obstacles(each.layout, models))]
        if not usable:
            return None
        best = min(usable, key=lambda each: each.seconds * (1 - _WORTH_CHANGING * (each is own)))
        changes = [*settings, *overrides(best.layout, own.layout, question.settings, cluster)]
        return _layout_row(best, question) | {"settings": changes}

    best = best_of(workload, own, ranked := rank_layouts(workload, own.layout, cluster))
    advice: dict[str, Any] = {"layouts": [_layout_row(found, question) for found in ranked], "best": best}
    if best and best["layout"]["offload"] and not workload.models.lora_rank:
        adapted = with_lora(workload)
        ranked = rank_layouts(adapted, own.layout, cluster)
        lora = best_of(adapted, forecast(adapted, own.layout, cluster), ranked, *LORA)
        advice["lora"] = lora if lora and lora["seconds"] < best["seconds"] else None
    if not best and (memory := forecast(workload, leanest(workload, own.layout, cluster), cluster).memory).short:
        largest = max((name for name in memory.parts if "host" not in name), key=memory.parts.__getitem__)
        changes = remedies(workload, own.layout, cluster)
        advice["shortfall"] = {"bytes": memory.short, "largest": largest, "changes": changes}
    return advice


def _layout_row(found: Forecast, question: Question) -> dict[str, Any]:
    lacking = obstacles(found.layout, question.models)
    layout = asdict(found.layout) | {"name": str(found.layout), "techniques": found.layout.techniques}
    return {"layout": layout, **_outcome(found, question), "runnable": not lacking, "needs": lacking}


def _outcome(found: Forecast, question: Question) -> dict[str, Any]:
    return _time(found.seconds, question) | {"peak_memory": found.memory.peak, "fits": not found.memory.short}


def _time(seconds: float, question: Question) -> dict[str, float]:
    hours = seconds * question.cluster.gpus / 3600
    return {"seconds": seconds, "gpu_hours": hours} | ({"cost": hours * question.price} if question.price else {})


def _flops(found: Forecast) -> dict[str, float]:
    """As a run's ledger counts them: profiling and training, without evaluation."""
    method = [found.profile, *found.phases]
    return {
        "paper": sum(stage.paper_flops for stage in method),
        "paper_profile": found.profile.paper_flops,
        "executed": sum(stage.flops for stage in method),
    }
