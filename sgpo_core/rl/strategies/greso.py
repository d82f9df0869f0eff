"""The batch source of GRESO (arXiv 2506.02177): DAPO, which skips the problems that keep giving no gradient."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from random import Random
from statistics import fmean
from typing import Any

from sgpo_core.rl.strategies.dapo import DynamicSampling
from sgpo_core.rl.strategies.sources import Draw, draws_of
from sgpo_core.rollout.sampler import derive_seed
from sgpo_core.training.groups import Group

# The shares of the sampled groups that may be all right, and all wrong.
_TARGETS = {"right": 1 / 12, "wrong": 1 / 6}
_LEAST_CHANCE = 0.01


@dataclass
class Greso(DynamicSampling):
    streaks: Mapping[str, int] = field(default_factory=dict)
    """A problem's latest visits in a row that were all right, or below 0, all wrong."""
    percents: Mapping[str, int] = field(default_factory=lambda: dict.fromkeys(_TARGETS, 50))
    """The chance of sampling a problem after one such visit."""
    considered: int = 0
    """Rows that were sampled or skipped, over all epochs."""
    _kinds: list[str] = field(default_factory=list)

    def next(self) -> list[Draw]:
        rows: list[tuple[str, int]] = []
        while len(rows) < self.batch_prompts and (row := self.take(1)):
            self.considered += 1
            streak = self.streaks.get(row[0][0], 0)
            chance = (self.percents["right" if streak > 0 else "wrong"] / 100) ** abs(streak)
            if Random(derive_seed(self.seed, "skip", self.considered)).random() < max(chance, _LEAST_CHANCE):
                rows += row
        return draws_of(rows)

    def observe(self, groups: list[Group]) -> list[Group] | None:
        streaks = dict(self.streaks)
        for group in (judged for group in groups if (judged := group.judged()).rollouts):
            self._kinds.append(kind := "mixed" if group.mixed else "right" if group.successes[0] else "wrong")
            before = streaks.get(group.problem_id, 0)
            streaks[group.problem_id] = {"mixed": 0, "right": max(before, 0) + 1, "wrong": min(before, 0) - 1}[kind]
        self.streaks = streaks
        if (batch := super().observe(groups)) is not None:
            if self._kinds and self.considered > len(self.rows):
                self.percents = {kind: self._adjusted(kind) for kind in _TARGETS}
            self._kinds = []
        return batch

    @property
    def state(self) -> dict[str, Any]:
        return super().state | {"streaks": self.streaks, "percents": self.percents, "considered": self.considered}

    def _adjusted(self, kind: str) -> int:
        too_many = fmean(own == kind for own in self._kinds) >= _TARGETS[kind]
        return min(95, max(5, self.percents[kind] + (-1 if too_many else 1)))
