"""What a command looks at before any long work."""

from functools import partial

from sgpo_core.commands.estimate import estimate_if_possible
from sgpo_core.config.reward import VerifierSettings
from sgpo_core.config.settings import Settings
from sgpo_core.errors import InputError
from sgpo_core.pipeline.disk import require_disk_for_run
from sgpo_core.pipeline.preflight import check_before_training
from sgpo_core.pipeline.profiling import make_plan
from sgpo_core.pipeline.reading import read_inputs, read_problems
from sgpo_core.pipeline.run import up_to_training
from sgpo_core.pipeline.setup import Setup
from sgpo_core.pipeline.trial import try_rewards
from sgpo_core.problems import training_by_name
from sgpo_core.report.trackers import require_trackers
from sgpo_core.rewards.code.isolation import isolation
from sgpo_core.rewards.code.sandbox import require_sandbox
from sgpo_core.stages.cache import Cache
from sgpo_core.stages.log import Silent
from sgpo_core.stages.shelf import Shelf
from sgpo_core.stages.states import PARTS


def check_before_work(setup: Setup, cache: Cache, *, trains: bool) -> None:
    """The host's own checks wait until the engines are needed, unless nothing could spare the run from them."""
    workers = cache.workers
    workers.before_start.append(workers.group.choose)
    if trains:
        workers.before_start.append(partial(_require_room_to_train, setup, cache))
    if not cache.shelf.store.keys("shard"):
        workers.check_host()
    check_rewards(setup, cache, trains=trains)
    require_trackers(setup.settings.log)
    workers.will_train = trains
    workers.after_start.append(partial(try_rewards, setup, cache, trains))
    if trains:
        check_training(setup, cache)


def check_rewards(setup: Setup, cache: Cache, *, trains: bool) -> None:
    data = setup.settings.data
    sources, functions = training_by_name(data), setup.added_functions if trains else {}
    for added in functions:
        if unknown := [name for name in added.sources if name not in sources]:
            raise InputError(f"reward.functions names the source {unknown[0]!r}. data.train has: {', '.join(sources)}.")
    verifiers = map(setup.verifier, (*sources.values(), *data.eval_sources()))
    for verifier in dict.fromkeys((*verifiers, *functions.values())):
        cache.workers.grader(verifier).verify_setup()
    check_environment(setup)
    for route in {isolation(verifier.sandbox).described for verifier in sandboxed(setup.settings)}:
        if route.startswith("Landlock"):
            cache.events.say(f"Programs are isolated by {route}.")


def sandboxed(settings: Settings) -> list[VerifierSettings]:
    verifiers = map(settings.verifier_for, (*settings.data.train_sources(), *settings.data.eval_sources()))
    tool = [settings.reward.verifier_only()] if "python" in settings.environment.tools else []
    return [*(verifier for verifier in dict.fromkeys(verifiers) if verifier.verifier == "code"), *tool]


def check_environment(setup: Setup) -> None:
    spec = setup.environment
    _ = spec.kit
    if spec.runs_programs:
        require_sandbox(spec.sandbox)
    for named in ("direct", *spec.settings.controllers, *spec.settings.eval_controllers):
        spec.controller(named)


def check_training(setup: Setup, cache: Cache) -> None:
    """A user's code or table is tried now, since a profile or the base model's scores may come before its turn."""
    settings, users = setup.settings, setup.users_strategy
    least = settings.least_group_size
    if users and not users.method.profiles:
        if settings.plan.table:
            raise InputError("plan.table needs a strategy that plans from it, and a class takes no table.")
        problems = read_problems(setup, cache).frame
        users.rehearse_class(problems, settings.plan.group_size, settings.train.batch_prompts, least)
    elif settings.plan.table:
        make_plan(setup, cache, read_inputs(setup, cache), None)
    elif users:
        users.rehearse_function(read_problems(setup, cache).frame, settings.profile.samples, least)
    check_before_training(setup)


def is_untrained(setup: Setup, dry: Cache) -> bool:
    up_to_training(setup, dry)
    return not all(own.cached for own in dry.made.values() if own.kind == "phase")


def _require_room_to_train(setup: Setup, cache: Cache) -> None:
    shelf = cache.shelf
    dry = Cache(Shelf(shelf.store, pinned=shelf.pinned), cache.workers, Silent(), redo=cache.redo)
    if not is_untrained(setup, dry):
        return
    # Of the states that an interrupted attempt left, only those on this path will make way for later ones.
    path = {own.key.partition("-")[0] for own in dry.made.values() if own.key}
    for kind, _, key in (claim.partition("/") for claim in list(shelf.lease.inherited)):
        if kind in PARTS and key.partition("-")[0] in path:
            shelf.keep(kind, key)
    require_disk_for_run(setup, shelf)
    _require_fit(setup, cache)
    check_teacher(setup)


def check_teacher(setup: Setup) -> None:
    if teacher := setup.teacher:
        teacher.require_suits(setup.model, setup.longest_training_sequence)
        teacher.require_reachable(setup.longest_training_sequence)


def _require_fit(setup: Setup, cache: Cache) -> None:
    """The estimate knows this machine's GPUs only. On a CPU, swap decides what fits."""
    layout = cache.workers.group.choose()
    if not (layout.gpus and layout.nodes == 1 and not layout.cluster and setup.settings.resources.check_memory):
        return
    if (estimate := estimate_if_possible(setup, cache)) and not estimate["fits"]:
        needed, there = estimate["peak_memory"] / 1e9, estimate["cluster"]["device"]["memory"] / 1e9
        raise InputError(
            f"Training is estimated to need {needed:.0f} GB on each GPU, and each has {there:.0f} GB. `sgpo estimate` "
            "names the changes that would fit, and the recipe one-gpu is made for a single H100. "
            "To try it anyway, set resources.check_memory=false."
        )
