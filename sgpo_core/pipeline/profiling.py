"""From a policy and its problems to the difficulty table, and from that to the plan."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import polars as pl

from sgpo_core.pipeline.reading import Inputs
from sgpo_core.pipeline.setup import Setup
from sgpo_core.problems import take
from sgpo_core.rollout.sampler import derive_seed
from sgpo_core.stages.cache import Cache
from sgpo_core.stages.given_table import GivenTable
from sgpo_core.stages.grades import TableStage
from sgpo_core.stages.made import Made
from sgpo_core.stages.plan import PlanStage
from sgpo_core.stages.samples import SamplesStage, Sampling
from sgpo_core.stages.subset import Subset
from sgpo_core.stages.weights import Weights
from sgpo_core.store.records import Part, Role


@dataclass(frozen=True)
class Planned:
    plan: Made
    samples: Made | None = None
    table: Made | None = None
    """With its samples, the profile that the plan was made from."""


def training_samples(
    setup: Setup, policy: Weights, problems: Subset, purpose: str, count: int, seed: int
) -> SamplesStage:
    """They are drawn as training draws its own."""
    own, resources = setup.settings.sampling, setup.settings.resources
    sampling = Sampling(purpose, count, seed, own.max_tokens, own.temperature, 1.0, own.stop, setup.numerics)
    return SamplesStage(policy, sampling, problems, shard_problems=resources.shard_problems)


def profile(setup: Setup, cache: Cache, problems: Subset, policy: Weights, epoch: int = 1) -> tuple[Made, Made]:
    """Returns the samples and the table."""
    own = setup.settings.profile
    stage = training_samples(setup, policy, problems, "profile", own.samples, own.seed)
    samples = cache.get(stage, _role("profile", epoch, "-samples"))
    return samples, cache.get(TableStage(samples, problems), _role("profile", epoch, "-table"))


def make_plan(setup: Setup, cache: Cache, inputs: Inputs | None, policy: Weights | None, epoch: int = 1) -> Planned:
    """It profiles the policy first, if the strategy plans from a table and the user gave none."""
    settings, strategy = setup.settings, setup.strategy
    given = GivenTable(Path(settings.plan.table).expanduser()) if settings.plan.table else None
    samples = table = None
    if inputs and policy and strategy.profiles and not given:
        problems = inputs.problems.among(partial(_to_profile, setup, inputs.problems))
        samples, table = profile(setup, cache, problems, policy, epoch)
    function = setup.users_strategy if strategy.profiles else None
    stage = PlanStage(
        plan=settings.plan,
        # A run that was cut short would otherwise be continued on the same first problems.
        seed=derive_seed(settings.seed, settings.continues) if settings.continues else settings.seed,
        problems=inputs.problems if inputs else None,
        profile=table,
        table=given,
        overlap=inputs.overlap if inputs else None,
        function=function,
        least_size=settings.least_group_size if function else PlanStage.least_size,
        has_teacher=bool(settings.teacher.model),
    )
    return Planned(cache.get(stage, _role("plan", epoch)), samples, table)


def _to_profile(setup: Setup, problems: Subset) -> pl.Series:
    return take(problems.frame, setup.strategy.profiled(len(problems.frame)), setup.settings.profile.seed)["problem_id"]


def _role(part: Part, epoch: int, suffix: str = "") -> Role:
    """Those of a later epoch depend on training, so `sgpo train` makes them."""
    if epoch == 1:
        return Role(part=part, name=part + suffix)
    return Role(part=part, name=f"{part}-epoch{epoch}{suffix}", epoch=epoch, also_by="train")
