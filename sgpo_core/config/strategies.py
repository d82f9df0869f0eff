"""The strategies, as values. Other code reads their fields, and never tests their names."""

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any


@dataclass(frozen=True)
class Strategy:
    source: str
    """The class that decides what each step samples and trains on, as `module:Class` within rl/strategies."""
    arguments: tuple[str, ...] = ()
    """The `plan` settings that the source is given. They are in each phase's key."""
    profiles: bool = False
    """Whether it starts from a difficulty table."""
    keeps_table: bool = False
    """Whether its own rollouts fill in the table as it trains. A profile then covers only some of the problems."""
    resamples: bool = False
    """Whether a step draws further problems until its batch is full, so that a phase takes fewer steps."""
    skips: bool = False
    """Whether it may pass over planned problems, so that a phase takes fewer steps."""
    group_size: int = 8
    """The default of `plan.group_size`."""
    imitates: bool = False
    """Whether it trains on one right answer of a group, by its likelihood, with no baseline."""

    @property
    def source_class(self) -> Any:
        return resolve_name(f"sgpo_core.rl.strategies.{self.source}")

    @property
    def plans_by_bucket(self) -> bool:
        """Otherwise its plan has every problem, at one group size."""
        return self.profiles and not self.keeps_table

    def profiled(self, problems: int) -> int:
        """How many it profiles. A first visit in training tells as much and teaches too, so a few may stand for all."""
        return min(problems, max(32, problems // 8)) if self.keeps_table else problems


STRATEGIES = {
    "online": Strategy("online:Online", ("alpha", "cooling"), profiles=True, keeps_table=True, group_size=4),
    "sgpo": Strategy("sources:FixedPlan", profiles=True),
    "grpo": Strategy("sources:FixedPlan"),
    "dapo": Strategy("dapo:DynamicSampling", ("max_rounds",), resamples=True),
    "frugal": Strategy("frugal:LikeliestRight", ("cooling",), keeps_table=True, group_size=4, imitates=True),
    "knapsack": Strategy("knapsack:Knapsack"),
    "greso": Strategy("greso:Greso", ("max_rounds",), resamples=True, skips=True),
}
USERS_FUNCTION = STRATEGIES["sgpo"]
"""It only makes the plan, so a phase is known by its rows."""
USERS_CLASS = Strategy("users:UsersSizes", skips=True)
