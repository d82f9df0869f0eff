"""Which problems are trained on, and with how many rollouts."""

import re
from pathlib import PurePath

from pydantic import Field, PositiveInt, field_validator, model_validator

from sgpo_core.config.section import Section
from sgpo_core.config.strategies import STRATEGIES, USERS_CLASS, Strategy

ABLATIONS = ("redraw_unsolved", "curriculum", "adaptive_groups", "filter", "reprofile")
"""Of the paper's method, so they choose it unless a strategy is named."""


class PlanSettings(Section):
    strategy: str = "online"
    """`online`, `sgpo`, `frugal`, `grpo`, `dapo`, `knapsack`, `greso`, or your own `file.py:name`."""
    group_size: PositiveInt = Field(default_factory=lambda own: STRATEGIES.get(own["strategy"], USERS_CLASS).group_size)
    """Rollouts per problem, where no table decides it. By default 4 for `online` and `frugal`, and otherwise 8."""
    table: str | None = Field(default=None, min_length=1)
    """A difficulty table of your own, to plan from instead of a profile."""
    alpha: float = Field(default=0.1, ge=0, le=1)
    """How often the unsolved problems are retried. For `sgpo` it is the share of them that joins every phase."""
    threshold: float = Field(default=0.75, gt=0, le=1)
    """Problems with a higher pass rate are trivial, and `sgpo` drops them."""
    epochs: PositiveInt = 1
    """Passes over the plan."""
    redraw_unsolved: bool = False
    """Draw the unsolved problems anew for each phase, instead of once."""
    curriculum: bool = True
    """Ablation: false shuffles the phases into one."""
    adaptive_groups: bool = True
    """Ablation: false gives every problem `group_size` rollouts."""
    filter: bool = True
    """Ablation: false keeps every trivial problem (G = 2) and every unsolved one (G = 8)."""
    reprofile: bool = False
    """Ablation: profile again with the trained policy before each later epoch."""
    max_rounds: PositiveInt = 10
    """The most batches that `dapo` and `greso` sample for one step."""
    cooling: float = Field(default=0.7, gt=0, le=1)
    """`online` and `frugal` sample at this share of `sampling.temperature`."""

    @field_validator("strategy")
    @classmethod
    def _is_a_strategy(cls, name: str) -> str:
        if name not in STRATEGIES and not re.fullmatch(r".+:[^\W\d]\w*", name):
            raise ValueError(
                f"plan.strategy = {name!r} is neither file.py:name nor one of {', '.join(map(repr, STRATEGIES))}"
            )
        return name

    @model_validator(mode="before")
    @classmethod
    def _with_the_ablations_strategy(cls, given: object) -> object:
        return {"strategy": "sgpo", **given} if isinstance(given, dict) and given.keys() & ABLATIONS else given

    @property
    def method(self) -> Strategy:
        """A user's strategy counts as uniform here, since only its code says whether it plans from a table."""
        return STRATEGIES.get(self.strategy, USERS_CLASS)

    @property
    def name(self) -> str:
        """The strategy's, without a folder, since reports get published."""
        return PurePath(self.strategy).name

    @property
    def is_users(self) -> bool:
        return self.strategy not in STRATEGIES

    @property
    def cools(self) -> bool:
        return "cooling" in self.method.arguments and self.cooling < 1

    @property
    def profiles(self) -> bool:
        return self.method.profiles
