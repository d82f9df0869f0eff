"""What a command looks at before any long work."""

from functools import partial

from sgpo_core.commands.estimate import estimate_if_possible
from sgpo_core.commands.trial import try_rewards
from sgpo_core.engines.layout import Sizing
from sgpo_core.errors import InputError
from sgpo_core.problems import training_by_name
from sgpo_core.report.trackers import require_trackers
from sgpo_core.rewards.code.sandbox import require_sandbox
from sgpo_core.stages.dag import Pipeline
from sgpo_core.stages.preflight import check_before_training


def check_before_work(pipeline: Pipeline, *, trains: bool) -> None:
    settings, workspace = pipeline.settings, pipeline.workspace
    load_rewards(pipeline, trains)
    load_environment(pipeline)
    workspace.before_sampling(partial(try_rewards, pipeline, trains))
    require_trackers(settings.log)
    if trains:
        rehearse_strategy(pipeline)
        check_before_training(settings, workspace.files)
        workspace.will_train(partial(fit_to_gpus, pipeline))


def load_rewards(pipeline: Pipeline, trains: bool) -> None:
    specs, data, workspace = pipeline.specs, pipeline.settings.data, pipeline.workspace
    sources, functions = training_by_name(data), specs.added_functions if trains else {}
    for added in functions:
        if unknown := [name for name in added.sources if name not in sources]:
            raise InputError(f"reward.functions names the source {unknown[0]!r}. data.train has: {', '.join(sources)}.")
    verifiers = map(specs.verifier, (*sources.values(), *data.eval_sources()))
    for verifier in dict.fromkeys((*verifiers, *functions.values())):
        if warning := workspace.grader(verifier).verify_setup():
            workspace.events.say(f"{verifier.setting}: {warning}")


def load_environment(pipeline: Pipeline) -> None:
    spec = pipeline.specs.environment
    if spec.runs_programs:
        require_sandbox(spec.sandbox)
    for named in (*spec.settings.controllers, *spec.settings.eval_controllers):
        spec.controller(named)


def rehearse_strategy(pipeline: Pipeline) -> None:
    """A user's code or table is tried now, since a profile or the base model's scores may come before its turn."""
    settings, users = pipeline.settings, pipeline.specs.users_strategy
    least = settings.train.least_group_size
    if users and not users.method.profiles:
        if settings.plan.table:
            raise InputError("plan.table needs a strategy that plans from it, and a class takes no table.")
        users.rehearse_class(pipeline.problems().frame, settings.plan.group_size, settings.train.batch_prompts, least)
    elif settings.plan.table:
        pipeline.plan()
    elif users:
        users.rehearse_function(pipeline.problems().frame, settings.profile.samples, least)


def fit_to_gpus(pipeline: Pipeline) -> Sizing | None:
    """The estimate knows this machine's GPUs only. On a CPU, swap decides what fits."""
    layout = pipeline.workspace.workers.choose()
    if not (layout.gpus and layout.nodes == 1 and not layout.cluster and pipeline.settings.resources.check_memory):
        return None
    if not (estimate := estimate_if_possible(pipeline)):
        return None
    found, device_bytes = estimate["layout"], estimate["cluster"]["device"]["memory"]
    if not estimate["fits"]:
        needed, there = estimate["peak_memory"] / 1e9, device_bytes / 1e9
        raise InputError(
            f"Training is estimated to need {needed:.0f} GB on each GPU, and each has {there:.0f} GB. `sgpo estimate` "
            "names the changes that would fit, and the recipe one-gpu is made for a single H100. "
            "To try it anyway, set resources.check_memory=false."
        )
    # The estimate takes vLLM to be installed, and the torch sampler keeps its weights through the update.
    if found["vllm"] != (layout.sampler == "vllm"):
        return None
    return Sizing(device_bytes, found["micro_batch_tokens"], found["checkpointing"], found["sampler_share"])
