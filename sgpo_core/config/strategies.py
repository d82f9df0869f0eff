"""The strategies, as values. Other code reads their fields, and never tests their names."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Strategy:
    source: str
    """The class that decides what each step samples and trains on, as `module:Class` within rl/strategies."""
    arguments: tuple[str, ...] = ()
    """The `plan` settings that the source is given. They are in each phase's key."""
    profiles: bool = False
    """Whether the plan is made from a difficulty table. Otherwise it has every problem, at one group size."""
    resamples: bool = False
    """Whether a step draws further problems until its batch is full, so that a phase takes fewer steps."""
    skips: bool = False
    """Whether it may pass over planned problems, so that a phase takes fewer steps."""
    tops_up: bool = False
    """Whether a group starts small, and grows while it has no success."""
    group_size: int = 8
    """The default of `plan.group_size`."""
    imitates: bool = False
    """Whether it trains on one right answer of a group, by its likelihood, with no baseline."""
    profiles_as_it_trains: bool = False
    """Whether only its first phase is profiled, and trains on those samples. Its own rollouts complete the table."""


STRATEGIES = {
    "sgpo": Strategy("sources:FixedPlan", profiles=True),
    "grpo": Strategy("sources:FixedPlan"),
    "dapo": Strategy("dapo:DynamicSampling", ("max_rounds",), resamples=True),
    "adaptive": Strategy("adaptive:AdaptiveSampling", tops_up=True, group_size=32),
    "frugal": Strategy("frugal:LikeliestRight", ("cooling",), group_size=4, imitates=True, profiles_as_it_trains=True),
    "knapsack": Strategy("knapsack:Knapsack"),
    "greso": Strategy("greso:Greso", ("max_rounds",), resamples=True, skips=True),
}
USERS_FUNCTION = STRATEGIES["sgpo"]
"""It only makes the plan, so a phase is known by its rows."""
USERS_CLASS = Strategy("users:UsersSizes", skips=True)


def smallest_group(most: int) -> int:
    """Of a strategy that tops groups up."""
    return max(2, most // 4)
