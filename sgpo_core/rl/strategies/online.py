"""The batch source of `online`: it keeps each problem's pass rate current, and trains where that is uncertain."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any, Self

import numpy as np

from sgpo_core.rl.strategies.sources import Draw, FixedPlan, draws_of
from sgpo_core.training.groups import Completion, Group

IMITATION_STEPS = 100
"""Right answers alone give the first gains cheaply. In published runs they stall after some hundreds of steps."""
_UNSEEN_WEIGHT, _SOLVED_WEIGHT = 1 / 3, 0.1
_FEW_ANSWERS, _MANY_ANSWERS = 2, 3
"""Distinct ones in a group, on average. Between these, groups keep their size."""
_MOST_GROWTH = 4
_BASELINE_ONLY = Completion((), ())
"""In place of an answer whose reward counts, and which gets no backward pass."""


@dataclass(kw_only=True)
class Online(FixedPlan):
    """An epoch has as many visits as the plan has rows, and each goes to the problem that is most overdue."""

    alpha: float
    profiled: Mapping[str, float] = field(default_factory=dict)
    """The pass rates that training starts from."""
    rates: dict[str, float] = field(default_factory=dict)
    last_visits: dict[str, int] = field(default_factory=dict)
    """What `visits` was when each problem was last drawn."""
    visits: int = 0
    steps: int = 0
    growth: int = 1
    """Groups are this many times the planned size."""

    def __post_init__(self) -> None:
        self.rates, self.last_visits = {**self.profiled, **self.rates}, dict(self.last_visits)
        self._copies = Counter(problem_id for problem_id, _ in self.rows)
        self._ids = list(self._copies)
        self._places = {problem_id: place for place, problem_id in enumerate(self._ids)}
        self._weights = np.array([self._weight(problem_id) for problem_id in self._ids])
        # As if an earlier pass had taken them in the plan's order.
        self._last = np.array(
            [self.last_visits.get(own, place - len(self._ids)) for own, place in self._places.items()]
        )

    @classmethod
    def of(cls, phase: Mapping[str, list[Any]], batch_prompts: int, **fields: Any) -> Self:
        rates = zip(phase["problem_id"], phase["pass_rate"], strict=True)
        profiled = {problem_id: rate for problem_id, rate in rates if rate is not None}
        return super().of(phase, batch_prompts, profiled=profiled, **fields)

    def next(self) -> list[Draw]:
        sizes = [self.growth * size for _, size in self.take(self.batch_prompts)]
        overdue = self._weights * (self.visits - self._last)
        places = np.resize(np.argsort(-overdue, kind="stable"), len(sizes))
        self.visits += len(sizes)
        self._last[places] = self.visits
        chosen = [self._ids[place] for place in places]
        self.last_visits |= dict.fromkeys(chosen, self.visits)
        return draws_of(zip(chosen, sizes, strict=True))

    def observe(self, groups: list[Group]) -> list[Group]:
        self.steps += 1
        judged = [own for group in groups if (own := group.judged()).rollouts]
        if judged:
            self._resize(judged)
        for group in judged:
            problem_id, rate = group.problem_id, fmean(group.successes)
            self.rates[problem_id] = (self.rates.get(problem_id, rate) + rate) / 2
            self._weights[self._places[problem_id]] = self._weight(problem_id)
        if self.has_critic:
            return groups  # A critic must see the true share of successes.
        return [self._pair(group) for group in judged if min(group.rewards) < max(group.rewards)]

    @property
    def state(self) -> dict[str, Any]:
        table = {"rates": dict(self.rates), "last_visits": dict(self.last_visits)}
        return super().state | table | {"visits": self.visits, "steps": self.steps, "growth": self.growth}

    @property
    def _imitates(self) -> bool:
        return self.steps <= IMITATION_STEPS * self.share

    def _weight(self, problem_id: str) -> float:
        """How often it is visited, against a problem that is solved half of the time."""
        rate = self.rates.get(problem_id)
        if rate is None:
            return self._copies[problem_id] * _UNSEEN_WEIGHT
        return self._copies[problem_id] * max(4 * rate * (1 - rate), self.alpha if rate < 0.5 else _SOLVED_WEIGHT)

    def _resize(self, groups: list[Group]) -> None:
        """A policy that repeats itself finds nothing new in a small group, and its repeats cost next to nothing."""
        answers = fmean(len({tuple(rollout.tokens) for rollout in group.rollouts}) for group in groups)
        if answers < _FEW_ANSWERS:
            self.growth = min(2 * self.growth, _MOST_GROWTH)
        elif answers > _MANY_ANSWERS:
            self.growth = max(self.growth // 2, 1)

    def _pair(self, group: Group) -> Group:
        """The likeliest of the best answers and of the worst. The latter is the mistake that the policy makes most."""
        ends = max(group.rewards), min(group.rewards)
        pair = group.likeliest(*([reward == end for reward in group.rewards] for end in ends))
        if self._imitates and pair.successes == [True, False]:
            return replace(pair, rollouts=[pair.rollouts[0], _BASELINE_ONLY])
        return pair
