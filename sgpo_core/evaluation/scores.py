"""avg@k, pass@k and majority vote, with intervals over problems."""

from collections import Counter
from collections.abc import Sequence
from math import comb, sqrt
from statistics import fmean, variance
from typing import Any

import polars as pl

_Z = 1.959964


def pass_at(k: int, successes: int, samples: int) -> float:
    """The unbiased estimate of the chance that at least one of k samples is right."""
    return 1 - comb(samples - successes, k) / comb(samples, k)


def rate_interval(rates: Sequence[float]) -> tuple[float, float]:
    """A 95% interval for the mean of per-problem pass rates.

    Problems are the units, since one problem's samples are not independent. It is Wilson's interval at the effective
    sample size, so it stays within [0, 1] and keeps a width when every problem scores the same.
    """
    mean, size = fmean(rates), float(len(rates))
    if len(rates) > 1 and (spread := variance(rates)):
        size *= mean * (1 - mean) / spread
    centre = mean + _Z**2 / (2 * size)
    margin = _Z * sqrt(mean * (1 - mean) / size + _Z**2 / (4 * size**2))
    scale = 1 + _Z**2 / size
    return max(0.0, (centre - margin) / scale), min(1.0, (centre + margin) / scale)


def majority(answers: Sequence[str | None], right: Sequence[bool]) -> float:
    """Whether the commonest answer is right. Ties share the credit."""
    votes = Counter(answer for answer in answers if answer is not None)
    if not votes:
        return 0.0
    correct = {answer for answer, is_right in zip(answers, right, strict=True) if is_right}
    most = max(votes.values())
    return fmean(answer in correct for answer, count in votes.items() if count == most)


def score(grades: pl.DataFrame) -> dict[str, Any]:
    """From one row per sample, with problem_id, verdict, answer, finished and tokens."""
    grades = grades.with_columns(right=pl.col("verdict") == "right")
    problems = (
        grades.group_by("problem_id", maintain_order=True).agg("right", "answer").select("right", "answer").rows()
    )
    k = len(problems[0][0])
    successes = [sum(right) for right, _ in problems]
    rates = [count / k for count in successes]
    finished = grades.filter("finished")
    return {
        "k": k,
        "problems": len(problems),
        "avg": fmean(rates),
        "interval": list(rate_interval(rates)),
        "pass_at": {
            str(n): fmean(pass_at(n, count, k) for count in successes)
            for n in sorted({k, *(2**power for power in range(k.bit_length()))})
        },
        "majority": fmean(majority(answers, right) for right, answers in problems),
        "cut_off": 1 - len(finished) / len(grades),
        "avg_finished": finished["right"].mean(),
        "mean_tokens": grades["tokens"].mean(),
    }
