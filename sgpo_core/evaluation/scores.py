"""avg@k, pass@k and majority vote, with intervals over problems."""

from collections import Counter
from collections.abc import Sequence
from math import comb
from statistics import fmean
from typing import Any

import polars as pl

from sgpo_core.errors import SgpoError
from sgpo_core.evaluation.intervals import rate_interval


def judged(grades: pl.DataFrame) -> pl.DataFrame:
    """Without the samples on which the verifier failed, which are neither right nor wrong."""
    kept = grades.filter(pl.col("verdict") != "error")
    if kept.is_empty():
        raise SgpoError("The verifier failed on every sample, so none is right or wrong. Try it with `sgpo grade`.")
    return kept


def pass_rates(grades: pl.DataFrame) -> dict[str, float]:
    """By problem id. A problem with no judged sample has none."""
    problems = judged(grades).group_by("problem_id", maintain_order=True).agg(pl.col("verdict") == "right")
    return {problem: sum(right) / len(right) for problem, right in problems.rows()}


def pass_at(k: int, successes: int, samples: int) -> float:
    """The unbiased estimate of the chance that at least one of k samples is right."""
    return 1 - comb(samples - successes, k) / comb(samples, k)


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
    k = grades["problem_id"].unique_counts().sort()[-1]
    kept = judged(grades).with_columns(right=pl.col("verdict") == "right")
    problems = kept.group_by("problem_id", maintain_order=True).agg("right", "answer").drop("problem_id").rows()
    rates = [sum(right) / len(right) for right, _ in problems]
    return {
        "k": k,
        "problems": len(problems),
        "avg": fmean(rates),
        "interval": list(rate_interval(rates)),
        "pass_at": {
            str(n): fmean(pass_at(min(n, len(right)), sum(right), len(right)) for right, _ in problems)
            for n in sorted({k, *(2**power for power in range(k.bit_length()))})
        },
        "majority": fmean(majority(answers, right) for right, answers in problems),
        "cut_off": 1 - grades["finished"].sum() / len(grades),
        "avg_finished": kept.filter("finished")["right"].mean(),
        "mean_tokens": grades["tokens"].mean(),
    }
