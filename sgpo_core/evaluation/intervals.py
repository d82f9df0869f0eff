"""95% intervals for a mean over problems. Problems are the units, since one problem's samples are not independent."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betaincinv

TAIL = 0.025


def rate_interval(rates: ArrayLike) -> tuple[float, float]:
    """For values from 0 to 1. If each is 0 or 1, this is Clopper and Pearson's interval."""
    return _lower_bound(rates), 1 - _lower_bound(np.subtract(1, rates))


def difference_interval(differences: ArrayLike) -> tuple[float, float]:
    """For values from -1 to 1."""
    low, high = rate_interval(np.add(1, differences) / 2)
    return 2 * low - 1, 2 * high - 1


def _lower_bound(rates: ArrayLike) -> float:
    """Gaffke's bound: a Bayesian bootstrap with one more problem, which scores 0.

    A few problems can look alike by luck, so their own spread is not enough. The bootstrap's distribution is taken as
    the beta distribution with its mean and variance.
    """
    values = np.append(rates, 0.0)
    mean, variance = values.mean(), values.var() / (len(values) + 1)
    if not variance:
        return 0.0
    size = mean * (1 - mean) / variance - 1
    return float(betaincinv(mean * size, (1 - mean) * size, TAIL))
