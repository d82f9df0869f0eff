"""Paired differences between runs, and the FLOPs that a score takes."""

from collections import Counter
from collections.abc import Mapping, Sequence
from math import pi, sqrt, tan
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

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
    sizes = Counter(benchmark for benchmark, _ in problems)
    weights = np.array([len(problems) / (len(sizes) * sizes[benchmark]) for benchmark, _ in problems])
    gains = weights * np.array(
        [[ours[problem] - theirs[problem] for problem in problems] for ours, theirs in zip(runs, baseline, strict=True)]
    )
    mean, margin = float(gains.mean()), _margin(gains)
    interval = [max(-1.0, mean - margin), min(1.0, mean + margin)] if margin > _ROUNDING else None
    return {"difference": mean, "interval": interval, "seeds": len(runs), "problems": len(problems)}


def _margin(gains: NDArray[np.float64]) -> float:
    """Half a 95% interval for the mean of a seeds × problems table, or 0 where the table shows no spread.

    A seed's luck is shared by all its problems, and a problem's by all seeds, so the cells are not independent. Each
    source of variance gets the t quantile of its own count (Banerjee's rule): many problems cannot hide few seeds.
    """
    seeds, problems = gains.shape
    over_seeds = float(gains.mean(axis=1).var(ddof=1)) / seeds if seeds > 1 else 0.0
    over_problems = float(gains.mean(axis=0).var(ddof=1)) / problems if problems > 1 else 0.0
    if seeds > 1 and problems > 1:
        # Both terms hold the noise of single cells, which must count once.
        noise = gains - gains.mean(axis=0) - gains.mean(axis=1, keepdims=True) + gains.mean()
        over_problems = max(0.0, over_problems - float((noise**2).sum()) / ((seeds - 1) * (problems - 1) * gains.size))
    parts = ((over_seeds, seeds), (over_problems, problems))
    return sqrt(sum(variance * t_quantile(count - 1) ** 2 for variance, count in parts if variance))


def t_quantile(degrees: int) -> float:
    """Student's two-sided 95% quantile. With t = √degrees · tan(angle), the density is a power of the cosine."""
    angles = np.linspace(0, min(pi / 2, 12 / sqrt(degrees)), 20_001)
    mass = np.cumsum(np.cos((angles[1:] + angles[:-1]) / 2) ** (degrees - 1))
    return sqrt(degrees) * tan(float(np.interp(0.95 * mass[-1], mass, angles[1:])))


def flops_to_reach(curves: Sequence[Curve], target: float) -> float | None:
    """The least budget at which the runs' latest scores average the target. None if they never do.

    Runs that fall short stay in the average, and nothing is interpolated between evaluations.
    """
    for budget in sorted({flops for curve in curves for flops, _ in curve}):
        latest = ([score for flops, score in curve if flops <= budget][-1] for curve in curves)
        if fmean(latest) >= target - _ROUNDING:
            return budget
    return None
