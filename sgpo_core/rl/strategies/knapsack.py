"""The batch source of Knapsack RL (arXiv 2509.25849): rollouts go where they are likeliest to give a gradient."""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import log
from statistics import fmean
from typing import Any

from sgpo_core.rl.strategies.sources import Draw, FixedPlan, draws_of
from sgpo_core.training.groups import Group

_REMEMBERED, _LEAST_ON_RECORD = 16, 8
_FEWEST, _MOST = 2, 128
_MAX_ADVANTAGE = 5


@dataclass
class Knapsack(FixedPlan):
    """The sizes of a step's rows add up to its budget."""

    verdicts: Mapping[str, str] = field(default_factory=dict)
    """Each problem's latest, as 0s and 1s."""

    def next(self) -> list[Draw]:
        rows = list(self.take(self.batch_prompts))
        known = [place for place, row in enumerate(rows) if len(self.verdicts.get(row[0], "")) >= _LEAST_ON_RECORD]
        rates = [fmean(map(int, self.verdicts[rows[place][0]])) for place in known]
        for place, size in zip(known, allocate(rates, sum(rows[place][1] for place in known)), strict=True):
            rows[place] = rows[place][0], size
        return draws_of(rows)

    def observe(self, groups: list[Group]) -> list[Group]:
        verdicts = dict(self.verdicts)
        for group in groups:
            new = "".join(str(int(success)) for success in group.judged().successes)
            verdicts[group.problem_id] = (verdicts.get(group.problem_id, "") + new)[-_REMEMBERED:]
        self.verdicts = verdicts
        return [replace(group, max_advantage=_MAX_ADVANTAGE) for group in groups]

    @property
    def state(self) -> dict[str, Any]:
        return super().state | {"verdicts": self.verdicts}


def allocate(rates: Sequence[float], budget: int) -> list[int]:
    """The group size for each pass rate."""
    sizes, mixed = [_FEWEST] * len(rates), [place for place, rate in enumerate(rates) if 0 < rate < 1]
    needs = sum(max(_FEWEST, int(min(_MOST, log(0.1) / log(max(rates[i], 1 - rates[i]))))) - _FEWEST for i in mixed)
    spare = max(0, budget - sum(sizes) - needs)
    unsolved, solved = ([place for place, rate in enumerate(rates) if rate == end] for end in (0, 1))
    for turn, place in enumerate(takers := unsolved or solved):
        sizes[place] = min(_MOST, _FEWEST + spare // len(takers) + (turn < spare % len(takers)))
    # A further rollout is worth less than the one before, so the greedy choice is the best.
    heap = sorted((-_gain(rates[place], _FEWEST), place) for place in mixed)
    for _ in range(budget - sum(sizes)):
        if not heap:
            break
        _, place = heapq.heappop(heap)
        sizes[place] += 1
        if sizes[place] < _MOST:
            heapq.heappush(heap, (-_gain(rates[place], sizes[place]), place))
    return sizes


def _gain(rate: float, size: int) -> float:
    """What one more rollout adds to the chance of a mixed group, times what a gradient teaches at this rate."""
    return (rate**size * (1 - rate) + (1 - rate) ** size * rate) * rate * (1 - rate) ** 2
