"""How many passes a sampler takes over a batch, one after another, and how many rows each of them has."""

from collections import Counter
from functools import lru_cache
from math import ceil
from statistics import fmean
from typing import NamedTuple

import numpy as np

from sgpo_core.estimate.layout import Parallelism
from sgpo_core.estimate.lengths import Lengths
from sgpo_core.estimate.workload import BatchShape

# A batch's last answers are followed down in this many stretches.
_STRETCHES = 12
_SIMULATED_STEPS = 500


class Stretch(NamedTuple):
    rows: float
    passes: float


Stretches = tuple[Stretch, ...]


def sampled_together(steps: int, layout: Parallelism) -> Counter[int]:
    """How often each number of a phase's steps is sampled as one batch."""
    bound = layout.staleness
    first = steps if layout.streams else min(steps, bound + 1)
    # Pools of their own refill when half of the steps are left.
    size = bound + 1 if layout.shares_devices else bound + 1 - (bound + 1) // 2
    whole, rest = divmod(steps - first, size)
    return Counter([first, *[size] * whole, *[rest] * bool(rest)])


@lru_cache(1024)
def passes_within_bound(step: BatchShape, steps: int, staleness: int) -> float:
    """The fewest for a continuous phase, however many slots there are. The mean of a few seeded trials."""
    random, lengths, size = np.random.default_rng(0), np.array(step.answers.quantiles), max(1, round(step.prompts))

    def trial() -> float:
        now, drawn, ends, due = 0.0, 0, np.empty(0), np.empty(0, int)
        for number in range(steps):
            # New groups start only when the learner has to wait, and all of them are then due by the same step.
            if drawn == number or _ready_at(ends, due - number, size) > now:
                allowed = min(steps, number + staleness + 1)
                places = random.random((allowed - drawn) * size) ** (1 / step.group) * (len(lengths) - 1)
                ends = np.append(ends, now + lengths[places.round().astype(int)])
                due, drawn = np.append(due, np.full(len(places), allowed - 1)), allowed
                now = _ready_at(ends, due - number, size)
            taken = np.flatnonzero(ends <= now)[:size]
            ends, due = np.delete(ends, taken), np.delete(due, taken)
        return now

    return fmean(trial() for _ in range(max(1, _SIMULATED_STEPS // steps)))


def _ready_at(ends: np.ndarray, steps_left: np.ndarray, size: int) -> float:
    """When a batch of these groups has ended, such that the later steps can train on all the others in time."""
    urgent = ((ends[steps_left <= left], left * size) for left in np.unique(steps_left))
    return float(max(np.sort(own)[len(own) - room - 1] for own, room in urgent if len(own) > room))


@lru_cache(4096)
def stretches(answers: Lengths, rollouts: float, replicas: int, slots: int, fewest: float) -> Stretches:
    """The slots stay full while rollouts wait. Then they thin out, until the longest answer of any replica ends."""
    longest = answers.longest(min(slots * replicas, rollouts))
    waiting = ceil(rollouts / replicas) - slots
    # A few that wait still start only when the shortest answers have ended.
    bounds = waiting * answers.mean / slots, answers.at(min(0.5, waiting / slots)), fewest - longest
    full = max(bounds) if waiting else 0
    tail: list[Stretch] = []
    done = 0.0
    for number in range(1, _STRETCHES + 1):
        end = longest if number == _STRETCHES else min(longest, answers.at((number - 0.5) / _STRETCHES))
        alive = slots * (1 - (number - 1) / _STRETCHES)
        if number == _STRETCHES:
            fed = sum(rows * passes for rows, passes in tail)
            alive = min(alive, slots * max(0, answers.mean - fed / slots) / max(end - done, 1))
        tail.append(Stretch(max(1, alive), end - done))
        done = end
    return Stretch(waiting * answers.mean / full if full else slots, full), *tail
