"""avg@k, pass@k and majority vote, with intervals over problems."""

from collections import Counter
from collections.abc import Sequence
from math import comb, fsum
from statistics import fmean
from typing import Any

import polars as pl

from sgpo_core.errors import SgpoError
from sgpo_core.evaluation.intervals import rate_interval

PARTIAL = "partial_credit"
"""The column that grades and tables have only if some answer earned any."""
IS_JUDGED = ~pl.col("verdict").is_in(["error", "not_applicable"])


def credit_of(grades: pl.DataFrame) -> pl.Expr:
    """1 for a right answer, and else any partial credit."""
    partial = pl.col(PARTIAL).fill_null(0) if PARTIAL in grades.columns else 0.0
    return (pl.col("verdict") == "right").cast(pl.Float64) + partial


def judged(grades: pl.DataFrame) -> pl.DataFrame:
    """Without the samples that are neither right nor wrong, since the verifier failed or they are not its task.

    Each gets its `credit`.
    """
    verdict = pl.col("verdict")
    # A cut-off answer never reaches the verifier, and must not stand for a problem that it declines.
    declined = (verdict == "not_applicable").any() & ~verdict.is_in(["right", "wrong"]).any()
    kept = grades.filter(IS_JUDGED, ~declined.over("problem_id"))
    if kept.is_empty():
        what = "returned None for" if "not_applicable" in grades["verdict"] else "failed on"
        raise SgpoError(f"The verifier {what} every sample, so none is right or wrong. Try it with `sgpo grade`.")
    return kept.with_columns(credit=credit_of(grades))


def pass_rates(grades: pl.DataFrame) -> dict[str, float]:
    """The mean credit, by problem id. A problem with no judged sample has none."""
    problems = judged(grades).group_by("problem_id", maintain_order=True).agg("credit")
    return {problem: fsum(credits) / len(credits) for problem, credits in problems.rows()}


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
    rates = list(pass_rates(grades).values())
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
        "avg_finished": kept.filter("finished")["credit"].mean(),
        "mean_tokens": grades["tokens"].mean(),
    }
