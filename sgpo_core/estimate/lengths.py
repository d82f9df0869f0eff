"""How long answers are. The mean decides the work, and the longest of a batch decides the depth."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist, fmean

import numpy as np

_QUANTILES = 4096
# Assumed: the standard deviation of the logarithm of a length.
_SPREAD = 0.6


@dataclass(frozen=True, eq=False)
class Lengths:
    quantiles: tuple[float, ...]
    """Ascending, and equally likely."""

    @classmethod
    def of(cls, tokens: Sequence[int]) -> "Lengths":
        ordered = np.sort(np.repeat(np.asarray(tokens, float), -(-_QUANTILES // len(tokens))))
        # The means of equal parts of the running sum keep the overall mean exact.
        edges = np.linspace(0, len(ordered), _QUANTILES + 1)
        sums = np.interp(edges, np.arange(len(ordered) + 1), np.concatenate([[0], ordered.cumsum()]))
        return cls(tuple((np.diff(sums) / np.diff(edges)).tolist()))

    @classmethod
    def assumed(cls, mean: float, limit: int) -> "Lengths":
        """Log-normal, cut off at the limit, with this mean after the cut."""
        shape = np.exp([NormalDist(0, _SPREAD).inv_cdf((i + 0.5) / _QUANTILES) for i in range(_QUANTILES)])
        low, high = 0.0, limit / shape[0]
        for _ in range(50):
            scale = (low + high) / 2
            low, high = (scale, high) if (shape * scale).clip(1, limit).mean() < mean else (low, scale)
        return cls(tuple((shape * high).clip(1, limit).tolist()))

    def moved(self, limit: int, new_limit: int) -> "Lengths":
        """Under another limit. The answers that the old one cut off are taken to end evenly between the two."""
        ended = [length for length in self.quantiles if length < limit - 1e-6]
        longer = np.linspace(limit, max(limit, new_limit), len(self.quantiles) - len(ended))
        return Lengths(tuple(np.minimum([*ended, *longer], new_limit).tolist()))

    @cached_property
    def mean(self) -> float:
        return fmean(self.quantiles)

    @cached_property
    def mean_square(self) -> float:
        return fmean(length**2 for length in self.quantiles)

    @cached_property
    def _gaps(self) -> np.ndarray:
        return np.diff(self.quantiles)

    def at(self, share: float) -> float:
        return self.quantiles[min(int(share * len(self.quantiles)), len(self.quantiles) - 1)]

    def longest(self, count: float) -> float:
        """The mean of the longest among this many, which is what adds up over batches."""
        all_shorter = np.linspace(0, 1, len(self.quantiles) + 1)[1:-1] ** max(count, 1)
        return self.quantiles[-1] - float(all_shorter @ self._gaps)

    def pairs(self, prompt: float) -> float:
        """Query and key pairs of an answer's tokens, but for the last, which is never fed back."""
        return prompt * (self.mean - 1) + (self.mean_square - self.mean) / 2
