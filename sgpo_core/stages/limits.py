"""What may end training before its plan does. At a constant rate a limit only says where to stop on the same path."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sgpo_core.cost.ledger import Cost
from sgpo_core.errors import InputError
from sgpo_core.stages.made import Made

StepRows = Sequence[dict[str, Any]]
"""A phase's steps so far."""


@dataclass(frozen=True, eq=False)
class Limits:
    """As one phase sees them."""

    max_steps: int | None = None
    max_flops: float | None = None
    max_hours: float | None = None
    paid: tuple[Made, ...] = ()
    """The earlier stages that count towards the FLOPs and the hours."""
    span: tuple[float, float] = (0.0, 1.0)
    """The shares of the run's planned problems at which the phase begins and ends."""
    steps_before: int = 0
    """Those of the run that this one continues. They count in `max_steps`, but use up none of it."""

    def shares(self, steps: StepRows) -> dict[str, float]:
        """How much of each budget is used up, by its setting."""
        shares = {}
        if self.max_flops:
            costs = *(own.cost for own in self.paid), *map(Cost.of_step, steps)
            # Drafts are in no key, so they may not move the end of a run.
            flops = sum(cost.executed - cost.rejected for cost in costs)
            shares["train.max_flops"] = flops / self.max_flops
        if self.max_hours:
            seconds = sum(own["seconds"] for own in (*(made.facts for made in self.paid), *steps))
            shares["train.max_hours"] = seconds / 3600 / self.max_hours
        return shares

    def spent(self, steps: StepRows) -> str | None:
        """The setting of a budget that is used up."""
        return next((setting for setting, share in self.shares(steps).items() if share >= 1), None)

    def progress(self, steps: StepRows, step: int, done: int, rows: int) -> float:
        """The share of the run that is done, when so many of this phase's rows are."""
        first, last = self.span
        stepped = (step - self.steps_before) / (self.max_steps - self.steps_before) if self.max_steps else 0.0
        return min(1.0, max(first + (last - first) * done / rows, stepped, *self.shares(steps).values()))

    def require_room(self) -> None:
        if setting := self.spent([]):
            share = self.shares([])[setting]
            raise InputError(f"{setting} leaves nothing for training: the stages before it took {share:.0%} of it.")
