"""How many passes a sampler takes over a batch, one after another, and how many rows each of them has."""

from collections import Counter
from functools import lru_cache
from math import ceil
from typing import NamedTuple

import numpy as np

from sgpo_core.cost.layout import Parallelism
from sgpo_core.cost.lengths import Lengths
from sgpo_core.cost.workload import BatchShape

# A batch's last answers are followed down in this many stretches.
_STRETCHES = 12
_TRIALS = 64


class Stretch(NamedTuple):
    rows: float
    passes: float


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
    """The fewest for a continuous phase, however many slots there are. The mean of a few seeded trials.

    A step's answers start once the step `staleness` + 1 before it is trained, and it waits for the longest of them.
    """
    window, random, lengths = min(steps, staleness + 1), np.random.default_rng(0), np.array(step.answers.quantiles)

    def longest(count: float) -> np.ndarray:
        places = random.random(_TRIALS) ** (1 / count) * (len(lengths) - 1)
        return np.asarray(lengths[places.round().astype(int)])

    # The first steps share out what started together, in the order that its groups end.
    shares = np.arange(1, window) / window
    ends = [np.full(_TRIALS, step.answers.at(share ** (1 / step.group))) for share in shares]
    ends.append(longest(window * step.rollouts))
    for _ in range(steps - window):
        ends.append(np.maximum(ends[-1], ends[-window] + longest(step.rollouts)))
    return float(ends[-1].mean())


@lru_cache(4096)
def stretches(answers: Lengths, rollouts: float, replicas: int, slots: int, fewest: float) -> tuple[Stretch, ...]:
    """The slots stay full while rollouts wait. Then they thin out, until the longest answer of any replica ends."""
    longest = answers.mean_longest(min(slots * replicas, rollouts))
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
