"""The batch source that every strategy builds on: which problems a step samples, and which groups it trains on."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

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


def draws_of(rows: Iterable[tuple[str, int]]) -> list[Draw]:
    draws: list[Draw] = []
    for problem_id, size in rows:
        earlier = sum(draw.size for draw in draws if draw.problem_id == problem_id)
        draws.append(Draw(problem_id, size, earlier))
    return draws


@dataclass
class FixedPlan:
    """Takes the plan's rows in order, and trains on all that was sampled."""

    rows: Sequence[tuple[str, int]]
    """A problem's id and its group size."""
    batch_prompts: int
    position: int = 0
    has_critic: bool = False
    seed: int = 0
    cooling: float = 1
    """It samples at this share of the policy's temperature."""
    share: float = 1
    """Of the real phase, where the estimate rehearses a part of it."""

    @classmethod
    def of(cls, phase: Mapping[str, list[Any]], batch_prompts: int, **fields: Any) -> Self:
        """From the columns of one phase of a plan."""
        return cls(list(zip(phase["problem_id"], phase["group_size"], strict=True)), batch_prompts, **fields)

    def next(self) -> list[Draw]:
        """The next problems, `batch_prompts` at most, and none at the phase's end. It may run ahead of `observe`."""
        return draws_of(self.take(self.batch_prompts))

    def take(self, count: int) -> Sequence[tuple[str, int]]:
        rows = self.rows[self.position : self.position + count]
        self.position += len(rows)
        return rows

    def observe(self, groups: list[Group]) -> list[Group] | None:
        """Sees the rewards. Returns the groups to train on, or None to sample more for the same step.

        If it asks for more when the problems have run out, it is called once more, with no groups.
        """
        return groups

    @property
    def state(self) -> dict[str, Any]:
        """The fields with which a resumed run, or the next phase, carries on. JSON, and valid between steps."""
        return {"position": self.position}
