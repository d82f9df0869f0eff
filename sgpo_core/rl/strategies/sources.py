"""The batch source that every strategy builds on: which problems a step samples, and which groups it trains on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sgpo_core.training.groups import Group


@dataclass(frozen=True)
class Draw:
    problem_id: str
    size: int
    first_index: int = 0
    """Where its samples' indices start, so that a problem drawn twice in a step gets fresh samples."""

    @property
    def indices(self) -> range:
        return range(self.first_index, self.first_index + self.size)


@dataclass
class FixedPlan:
    """Takes the plan's rows in order, and trains on all that was sampled."""

    rows: Sequence[tuple[str, int]]
    """A problem's id and its group size."""
    batch_prompts: int
    position: int = 0
    has_critic: bool = False

    def next(self) -> list[Draw]:
        """The next problems, `batch_prompts` at most, and none at the phase's end. It may run ahead of `observe`."""
        rows = self.rows[self.position : self.position + self.batch_prompts]
        self.position += len(rows)
        draws: list[Draw] = []
        for problem_id, size in rows:
            draws.append(Draw(problem_id, size, sum(draw.size for draw in draws if draw.problem_id == problem_id)))
        return draws

    def observe(self, groups: list[Group]) -> list[Group] | None:
        """Sees the rewards. Returns the groups to train on, or None to sample more for the same step.

        If it asks for more when the problems have run out, it is called once more, with no groups.
        """
        return groups

    def top_ups(self) -> list[Draw]:
        """More samples of the groups that it just saw. With none, a step that needs more takes the next problems."""
        return []

    @property
    def state(self) -> dict[str, Any]:
        """The fields with which a resumed run, or the next phase, carries on. JSON, and valid between steps."""
        return {"position": self.position}
