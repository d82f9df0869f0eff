"""A reward for speed, after CudaPerf (arXiv 2607.20908). Only a program that passes every test is timed."""

from collections.abc import Callable
from math import log2
from statistics import median

from sgpo_core.rewards.code.testing import BrokenTests, Result

NOT_COMPILED = -3.0
_ALL_FAILED = -2.0
# CudaPerf pays the speed-up alone. With this added, a slow right program still beats one that fails a test.
_RIGHT = 1.0
_LEAST_GAIN, _MOST_GAIN = -0.5, 4.0
_ROUNDS = 5
# In doublings. A smaller difference may be noise, which a group's standardised advantages would magnify.
_STEP = 0.5
_LEAST_SECONDS = 1e-3


def speed_reward(run: Callable[[], Result], run_reference: Callable[[], Result]) -> float:
    """The two take turns, so that a slow spell of the machine slows both."""
    gains = []
    for _ in range(_ROUNDS):
        if not (own := run()).is_right:
            return _ALL_FAILED * (1 - own.passed / own.tests) if own.compiled else NOT_COMPILED
        if not (reference := run_reference()).is_right:
            raise BrokenTests("its reference solution fails its tests, so there is no speed to compare with")
        gains.append(log2(max(reference.seconds, _LEAST_SECONDS) / max(own.seconds, _LEAST_SECONDS)))
    return _RIGHT + min(max(round(median(gains) / _STEP) * _STEP, _LEAST_GAIN), _MOST_GAIN)
