"""Whether a policy has only become narrower since an earlier evaluation."""

import polars as pl

from sgpo_core.evaluation.intervals import difference_interval
from sgpo_core.evaluation.scores import judged

# With a higher avg@k there is nothing left to gain, and entropy is meant to fall.
_MASTERED = 0.9
# Between avg@k and pass@k lie the problems that give mixed groups.
_NO_ROOM, _AMPLE_ROOM = 0.05, 0.2


def collapse(earlier: pl.DataFrame, final: pl.DataFrame, entropies: pl.Series) -> str | None:
    """What shows it, from one benchmark's grades at two times, and the entropy of each step between them.

    A fall of pass@k counts whatever avg@k does, since problems that were solved no longer are.
    """
    problems = _by_problem(earlier).join(_by_problem(final), "problem_id", suffix="_final").sort("problem_id")
    if problems.is_empty():
        return None
    means, k = problems.drop("problem_id").mean().row(0, named=True), max(final["problem_id"].unique_counts())
    scores = f"avg@{k} went from {means['avg']:.2f} to {means['avg_final']:.2f}"
    if difference_interval(problems["solved_final"] - problems["solved"])[1] < 0:
        return f"pass@{k} fell from {means['solved']:.2f} to {means['solved_final']:.2f} while {scores}"
    if means["avg_final"] >= _MASTERED:
        return None
    if means["solved_final"] - means["avg_final"] < _NO_ROOM and means["solved"] - means["avg"] > _AMPLE_ROOM:
        return f"{scores}, but pass@{k} is only {means['solved_final']:.2f}, so it fails the same problems every time"
    stands_still = difference_interval(problems["avg_final"] - problems["avg"])[0] <= 0
    if stands_still and (fifth := len(entropies) // 5):
        first, last = (sum(part) / fifth for part in (entropies.head(fifth), entropies.tail(fifth)))
        if last < first / 2:
            return f"the entropy fell from {first:.2g} to {last:.2g} while {scores}"
    return None


def _by_problem(grades: pl.DataFrame) -> pl.DataFrame:
    solved = (pl.col("verdict") == "right").any().cast(pl.Float64)
    return judged(grades).group_by("problem_id").agg(avg=pl.mean("credit"), solved=solved)
