"""How much of a gain is format, and how much is skill. docs/diagnosing.md explains the method."""

from typing import Any

import polars as pl

from sgpo_core.evaluation.intervals import difference_interval
from sgpo_core.evaluation.scores import judged


def gain(base_grades: pl.DataFrame, final_grades: pl.DataFrame) -> dict[str, Any] | None:
    """From one row per sample, with problem_id and verdict. None if no problem was judged for both.

    Each problem is split on its own, so that starting to answer the hard ones does not look like a loss of skill.
    """
    problems = _shares(base_grades).join(_shares(final_grades), "problem_id", suffix="_final").sort("problem_id")
    if problems.is_empty():
        return None
    total = problems["right_final"] - problems["right"]
    # Null where a model never answered: nothing shows a change of skill there.
    change = problems["accuracy_final"] - problems["accuracy"]
    skill = change.fill_null(0) * (problems["answered"] + problems["answered_final"]) / 2
    parts = {"total": total, "format": total - skill, "skill": skill}
    return {
        **{name: {"difference": part.mean(), "interval": [*difference_interval(part)]} for name, part in parts.items()},
        "answered": {"base": problems["answered"].mean(), "final": problems["answered_final"].mean()},
        "problems": len(problems),
        "answered_by_both": change.count(),
    }


def _shares(grades: pl.DataFrame) -> pl.DataFrame:
    right, answered = pl.col("credit"), ~pl.col("verdict").is_in(["cut_off", "no_answer"])
    by_problem = judged(grades).group_by("problem_id")
    return by_problem.agg(right=right.mean(), answered=answered.mean(), accuracy=right.filter(answered).mean())
