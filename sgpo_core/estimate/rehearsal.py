"""What a strategy samples and trains on. Its own code runs, on rewards that are drawn from the pass rates."""

import sys
from dataclasses import astuple, dataclass, replace
from math import ceil
from random import Random
from typing import Any

import polars as pl

from sgpo_core.config.settings import Settings
from sgpo_core.rl.strategies.sources import Draw, FixedPlan
from sgpo_core.rl.teaching import Teaching, lessons_beside
from sgpo_core.training.groups import Completion, Group

# About this many visits of problems, and at least this many batches, stand for a longer phase in all its epochs.
_VISITS, _BATCHES = 2048, 8


@dataclass
class Tally:
    steps: float = 0
    rounds: float = 0
    groups: float = 0
    rollouts: float = 0
    trained_groups: float = 0
    trained_rollouts: float = 0
    taught_groups: float = 0
    taught_rollouts: float = 0

    def __mul__(self, times: float) -> "Tally":
        return Tally(*(total * times for total in astuple(self)))


class Rehearsal:
    """Takes the phases in order, since a strategy may remember earlier ones. Users' own code is not run."""

    def __init__(self, settings: Settings) -> None:
        self._plan, self._train, self._random = settings.plan, settings.train, Random(0)
        self._teaching = Teaching(settings.teacher.problems == "all", sys.maxsize) if settings.teacher.model else None
        self._is_scored = settings.reward.verifier != "none" or bool(settings.reward.functions)
        self._rates: dict[str, float] = {}
        self._state: dict[str, Any] = {}

    def of_phase(self, rows: pl.DataFrame, most_steps: int) -> Tally:
        plan, size = self._plan, self._train.batch_prompts
        # The same problems in every epoch, and as many as leave the same last batch.
        count = max(_BATCHES, _VISITS // plan.epochs // size) * size + len(rows) % size
        own = rows.filter(pl.col("problem_id").hash().rank("ordinal") <= count)
        for name, successes, samples in own.select("problem_id", "successes", "samples").rows():
            # Jeffreys' posterior, since a few samples leave the true rate open.
            self._rates.setdefault(name, self._random.betavariate(successes + 0.5, samples - successes + 0.5))
        kind = FixedPlan if plan.is_users else plan.method.source_class
        given = plan.model_dump(include=set(plan.method.arguments)) | self._state | {"position": 0}
        given["has_critic"] = self._train.objective == "ppo"
        source, tally = kind.of(own.to_dict(as_series=False), size, share=len(own) / len(rows), **given), Tally()
        while tally.steps < most_steps and (draws := source.next()):
            self._step(source, draws, tally)
        self._state = source.state
        by_batches = tally * (ceil(len(rows) / size) / ceil(len(own) / size))
        if by_batches.steps > most_steps:
            return tally * (most_steps / tally.steps)
        by_rollouts = tally * (sum(rows["group_size"]) / sum(own["group_size"]))
        return replace(by_rollouts, steps=by_batches.steps, rounds=by_batches.rounds)

    def _step(self, source: FixedPlan, draws: list[Draw], tally: Tally) -> None:
        observed: list[Group] = []
        while True:
            tally.rounds += bool(draws)
            tally.groups += len(draws)
            tally.rollouts += sum(draw.size for draw in draws)
            observed += (latest := [self._group(draw) for draw in draws])
            if (batch := source.observe(latest)) is not None:
                break
            draws = source.next()
        trained = list(filter(None, map(self._with_a_gradient, batch + lessons_beside(batch, observed))))
        taught = [len(group.rollouts) for group in observed if group.rollouts[0].taught]
        tally.taught_groups += len(taught)
        tally.taught_rollouts += sum(taught)
        tally.steps += 1
        tally.trained_groups += len(trained)
        tally.trained_rollouts += sum(trained)

    def _group(self, draw: Draw) -> Group:
        right = [self._is_scored and self._random.random() < self._rates[draw.problem_id] for _ in range(draw.size)]
        # Long answers are all distinct.
        rollouts = [Completion((index,), ()) for index in draw.indices]
        group = Group(draw.problem_id, (), rollouts, list(map(float, right)), right)
        return self._teaching.marked(group) if self._teaching else group

    def _with_a_gradient(self, group: Group) -> int:
        size, right = sum(bool(own.tokens) for own in group.rollouts), sum(group.successes)
        counts = {"ppo": size, "pos_neg": size, "rft": right, "masked_grpo": right * group.mixed}
        if self._train.kl or self._train.entropy or group.rollouts[0].taught:
            return size
        return counts.get(self._train.objective, size * group.mixed)
