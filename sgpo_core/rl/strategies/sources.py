"""Batch sources: which problems each step samples, and which groups it trains on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from sgpo_core.training.groups import Group


@dataclass(frozen=True)
class Draw:
    problem_id: str
    size: int
    first_index: int = 0
    """Where its samples' indices start, so that a problem drawn twice in a step gets fresh samples."""


class BatchSource(Protocol):
    def next(self) -> list[Draw]:
        """What to sample now. Empty when the phase is over."""

    def observe(self, groups: list[Group]) -> list[Group] | None:
        """Sees the rewards. Returns the groups to train on, or None to sample more for the same step."""

    @property
    def state(self) -> dict[str, Any]:
        """JSON from which the constructor carries on, valid between steps."""


class FixedPlan:
    """Takes the plan's rows in order."""

    def __init__(self, rows: Sequence[tuple[str, int]], batch_prompts: int, position: int = 0) -> None:
        self._rows, self._batch_prompts, self._position = rows, batch_prompts, position

    def next(self) -> list[Draw]:
        rows = self._rows[self._position : self._position + self._batch_prompts]
        self._position += len(rows)
        draws: list[Draw] = []
        for problem_id, size in rows:
            draws.append(Draw(problem_id, size, sum(draw.size for draw in draws if draw.problem_id == problem_id)))
        return draws

    def observe(self, groups: list[Group]) -> list[Group] | None:
        return groups

    @property
    def state(self) -> dict[str, Any]:
        return {"position": self._position}


class DynamicSampling(FixedPlan):
    """DAPO's source: drops groups that are all right or all wrong, and samples on until the batch is full."""

    def __init__(self, rows: Sequence[tuple[str, int]], batch_prompts: int, max_rounds: int, position: int = 0) -> None:
        super().__init__(rows, batch_prompts, position)
        self._max_rounds, self._rounds = max_rounds, 0
        self._mixed: list[Group] = []

    def observe(self, groups: list[Group]) -> list[Group] | None:
        self._mixed += [group for group in groups if group.mixed]
        self._rounds += 1
        can_go_on = self._rounds < self._max_rounds and self._position < len(self._rows)
        if len(self._mixed) < self._batch_prompts and can_go_on:
            return None
        batch, self._mixed, self._rounds = self._mixed[: self._batch_prompts], [], 0
        return batch
