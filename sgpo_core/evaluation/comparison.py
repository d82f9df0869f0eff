"""Paired differences between runs, and the FLOPs that a score takes."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np
from scipy.special import stdtrit

from sgpo_core.evaluation.intervals import TAIL, difference_interval

Rates = Mapping[tuple[str, str], float]
"""One run's pass rates, by benchmark and problem."""
Curve = Sequence[tuple[float, float]]
"""FLOPs spent and the score then, in order. It starts with the base model at no cost."""

# Means of the same scores, summed in another order, differ by rounding.
_ROUNDING = 1e-9


def paired_difference(runs: Sequence[Rates], baseline: Sequence[Rates]) -> dict[str, Any] | None:
    """The mean gain over the baseline, seed by seed on the problems that both have. Benchmarks weigh the same."""
    problems = sorted(set(runs[0]).intersection(*runs, *baseline))
    if not problems:
        return None
    gains = np.array(
        [[ours[key] - theirs[key] for key in problems] for ours, theirs in zip(runs, baseline, strict=True)]
    )
    _, starts, sizes = np.unique([benchmark for benchmark, _ in problems], return_index=True, return_counts=True)
    weighted = gains * np.repeat(len(problems) / (len(sizes) * sizes), sizes)
    # A seed's luck is shared by all its problems, and a problem's by all seeds, so the cells are not independent. Each
    # source gets a margin from its own count: many problems hide neither few seeds nor a small benchmark.
    by_benchmark = np.split(gains.mean(axis=0), starts[1:])
    squares = np.square([np.subtract(difference_interval(own), own.mean()) / len(sizes) for own in by_benchmark]).sum(0)
    if len(runs) > 1:
        squares += stdtrit(len(runs) - 1, TAIL) ** 2 * weighted.mean(axis=1).var(ddof=1) / len(runs)
    mean = float(weighted.mean())
    interval = (mean + np.sqrt(squares) * (-1, 1)).clip(-1, 1).tolist() if gains.any() else None
    return {"difference": mean, "interval": interval, "seeds": len(runs), "problems": len(problems)}


def flops_to_reach(curves: Sequence[Curve], target: float) -> float | None:
    """The least budget at which the runs' latest scores average the target. None if they never do.

    Runs that fall short stay in the average, and nothing is interpolated between evaluations.
    """
    for budget in sorted({flops for curve in curves for flops, _ in curve}):
        latest = ([score for flops, score in curve if flops <= budget][-1] for curve in curves)
        if fmean(latest) >= target - _ROUNDING:
            return budget
    return None
