"""Trains on the plan phase by phase, and fine-tunes on pairs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from math import inf

from sgpo_core.errors import InputError
from sgpo_core.pipeline.disk import peak_disk
from sgpo_core.pipeline.profiling import Planned, make_plan
from sgpo_core.pipeline.reading import Inputs
from sgpo_core.pipeline.scoring import benchmark_samples
from sgpo_core.pipeline.setup import Setup
from sgpo_core.stages.cache import Cache
from sgpo_core.stages.held_out import HeldOut
from sgpo_core.stages.limits import Limits
from sgpo_core.stages.made import Made
from sgpo_core.stages.phase import AddedRewards, Drawing, PhaseStage
from sgpo_core.stages.plan import Rows, phases_of, planned_steps
from sgpo_core.stages.states import PARTS
from sgpo_core.stages.step_log import STEPS
from sgpo_core.stages.stored_answers import TrainingAnswers
from sgpo_core.stages.subset import Subset
from sgpo_core.stages.supervised import SupervisedStage
from sgpo_core.stages.training import Saving, evict_beaten
from sgpo_core.stages.visits import VisitsStage
from sgpo_core.stages.weights import Weights
from sgpo_core.store.records import Role
from sgpo_core.store.upkeep import training_behind

IsDue = Callable[[int], bool]


@dataclass(frozen=True)
class Place:
    """Where a phase stands in the plan."""

    rows: Rows
    span: tuple[float, float] = (0.0, 1.0)
    ends_epoch: bool = True
    follows_epoch: bool = False


@dataclass(frozen=True)
class Trained:
    weights: Weights
    step: int | None
    """A dry run may not know it."""
    held_out: HeldOut | None


def fine_tune(setup: Setup, cache: Cache, pairs: Made | None, start: Weights) -> Weights:
    """Without pairs, the weights stay as they are."""
    if pairs is None:
        return start
    settings, when = setup.settings, pairs.role.policy
    stage = SupervisedStage(
        start=start,
        pairs=pairs,
        sft=settings.sft,
        seed=settings.seed,
        resources=setup.precision,
        stop=settings.sampling.stop,
        saving=Saving(settings.checkpoints, partial(peak_disk, setup)),
    )
    role = Role(part="train", name=f"train-sft-{when}", policy=when, also_by="profile" if when == "before" else None)
    cache.restore(weights := Weights(start.model, cache.get(stage, role), start=start, stage=stage))
    return weights


def starting_weights(setup: Setup, cache: Cache, pairs: Made | None) -> Weights:
    """The base model's, after any warm start on these pairs, or else those of the run that this one continues."""
    if not (key := setup.settings.continues):
        return fine_tune(setup, cache, pairs, setup.base)
    if not (record := cache.shelf.find("phase", key)):
        raise InputError(f"This run continues phase/{key}, which {cache.shelf.store.root} does not have.")
    for part in PARTS:
        cache.shelf.keep(part, key)
    for earlier in training_behind(cache.shelf.store, key):
        cache.shelf.keep(earlier.manifest.kind, earlier.key)
    return Weights(setup.model, Made(Role(part="train", name="the continued run"), "phase", key, record), setup.base)


def train(
    setup: Setup, cache: Cache, inputs: Inputs, planned: Planned, start: Weights, is_due: IsDue | None = None
) -> Trained:
    """The steps that are due get a held-out score, even if they must be taken again. Otherwise eval.every decides."""
    plan, held_out = setup.settings.plan, _held_out(setup, cache, inputs, start, is_due)
    weights, answers, continues = start, TrainingAnswers(inputs.problems, planned.samples), setup.settings.continues
    # Adapters and the KL term keep referring to what the continued run began with.
    start, before = (setup.base, start.made.facts["last_step"]) if continues and start.made else (start, 0)
    paid, phases, ended = [*filter(None, (start.made, planned.samples))], list[tuple[PhaseStage, Made]](), False
    for epoch in range(1, plan.epochs + 1):
        if epoch > 1 and plan.reprofile:
            planned = make_plan(setup, cache, inputs, weights, epoch)
            paid += filter(None, [planned.samples])
        for place in _places(planned.plan, epoch, plan.epochs):
            problems = inputs.problems.among(place.rows.problem_ids)
            stage = replace(
                phase(setup, problems, place, start, tuple(paid), before),
                parent=weights if phases or continues else None,
                held_out=held_out,
                answers=answers,
                profile=planned.table,
                earlier=tuple(made for _, made in phases),
                steps_before=phases[-1][0].most_steps if phases else before,
            )
            if ended := bool(phases and all(own.found for own in paid) and stage.limits.spent([])):
                break  # A new profile took the rest of the budget.
            made = cache.get(stage, Role(part="train", name=place.rows.name, epoch=epoch))
            weights = Weights(start.model, made, start=start, stage=stage)
            phases.append((stage, made))
            paid.append(made)
            if ended := _after_phase(cache, stage, made):
                break
        if ended:
            break
    cache.restore(weights)
    if setup.strategy.keeps_table:
        visits = VisitsStage(planned.table, tuple(made for _, made in phases))
        cache.get(visits, Role(part="train", name="table-after-training"))
    return Trained(weights, made.facts["last_step"] if made.found else None, held_out)


def phase(
    setup: Setup, problems: Subset, place: Place, start: Weights, paid: tuple[Made, ...] = (), before: int = 0
) -> PhaseStage:
    """As the first of a run, whose steps are numbered from `before` on."""
    settings, own, strategy = setup.settings, setup.settings.train, setup.strategy
    last_step, paid = own.max_steps and before + own.max_steps, paid if own.max_flops or own.max_hours else ()
    limits = Limits(last_step, own.max_flops, own.max_hours, paid, place.span, before)
    # A step that draws until its batch is full takes the problems that were sampled ahead, up to the limit.
    is_cut = own.max_steps and own.max_staleness and strategy.resamples
    arguments, users = settings.plan.model_dump(include={*strategy.arguments}), setup.users_strategy
    saving = settings.checkpoints, partial(peak_disk, setup), settings.log.rollout_groups
    return PhaseStage(
        start=start,
        rows=place.rows,
        problems=problems,
        seed=settings.seed,
        drawing=Drawing(strategy, arguments, None if strategy.profiles else users),
        train=own,
        sampling=settings.sampling,
        stop=settings.sampling.stop,
        reward=settings.reward,
        added=AddedRewards(setup.added_functions, problems, lambda: before + planned_steps(place.rows.plan, own)),
        critic=setup.other_model(own.critic),
        reward_model=setup.other_model(settings.reward.model),
        teacher=setup.teacher,
        least_size=settings.least_group_size,
        resources=setup.numerics,
        separate=setup.overlaps,
        in_blocks=bool(own.max_staleness) and not (setup.overlaps or own.continuous),
        limits=limits,
        pace=limits if own.lr_schedule != "constant" else Limits(last_step) if is_cut else None,
        saving=Saving(*saving, place.ends_epoch, place.follows_epoch),
    )


def _places(plan: Made, epoch: int, epochs: int) -> Iterator[Place]:
    phases = phases_of(plan, epoch)
    ends = list(accumulate((len(rows.frame) if plan.found else 1 for rows in phases), initial=0))
    for number, rows in enumerate(phases):
        first, last = ((epoch - 1 + end / ends[-1]) / epochs for end in ends[number : number + 2])
        yield Place(rows, (first, last), rows is phases[-1], number == 0)


def _after_phase(cache: Cache, stage: PhaseStage, made: Made) -> bool:
    """Tells of its steps, if it has not done so itself. Returns whether training ends here."""
    if not made.found:
        return not stage.rows.plan.found or stage.most_steps >= (stage.limits.max_steps or inf)
    cache.trackers.steps(made.path / STEPS)
    ends, last = stage.ends_training(made.artifact), made.facts["last_step"]
    # The last step of all is scored as the final model, unless it is due too.
    steps = range(made.facts["first_step"], last + bool(not ends or (stage.held_out and stage.held_out.is_due(last))))
    for _, beaten in stage.held_out.catch_up(made.identity().partition("-")[0], steps) if stage.held_out else ():
        evict_beaten(cache.shelf, beaten)
    return ends


def _held_out(setup: Setup, cache: Cache, inputs: Inputs, start: Weights, is_due: IsDue | None) -> HeldOut | None:
    own, every = setup.settings.eval, setup.settings.eval.every
    if not (inputs.benchmarks and (is_due or every)):
        return None
    benchmarks = benchmark_samples(setup, inputs.benchmarks, start)
    keeps_best = bool(every) and setup.settings.checkpoints.keep_best
    due = is_due or (lambda step: step % (every or 1) == 0)
    return HeldOut(cache, benchmarks, due, own.patience, keeps_best, insists=is_due is not None)
