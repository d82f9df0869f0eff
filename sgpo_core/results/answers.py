"""What the model wrote in a run: in its profile, its training and its evaluations."""

import json
from collections.abc import Iterator
from typing import Any

import polars as pl

from sgpo_core.evaluation.scores import IS_JUDGED, PARTIAL, credit_of
from sgpo_core.results.results import Results
from sgpo_core.results.runs import Run
from sgpo_core.stages.grades import GRADES
from sgpo_core.stages.made import Made
from sgpo_core.stages.rollouts import read_rollouts

_PROBLEMS_AT_ONCE = 256


def trained_answers(run: Run, problems: pl.DataFrame, step: int | None) -> Iterator[pl.DataFrame]:
    for part in (part for phase in run.phases for part in read_rollouts(run.store, phase, step)):
        yield _with_problems(part if step is None else part.filter(step=step), problems)


def sampled_answers(run: Results, samples: Made, problems: pl.DataFrame) -> Iterator[pl.DataFrame]:
    """Of a profile or an evaluation, by problem. Those whose grading broke off have no verdict."""
    place, role = ("part", "epoch", "benchmark", "policy", "step"), samples.role
    graded = (own for own in run.stages if own.kind in ("profile", "evaluation"))
    stage = next((own for own in graded if all(getattr(own.role, name) == getattr(role, name) for name in place)), None)
    grades = pl.DataFrame(
        schema={"problem_id": pl.String, "index": pl.Int32, "verdict": pl.String, "answer": pl.String}
    )
    if stage:
        grades = stage.table(GRADES).drop("finished", "tokens", "prompt_tokens")
        problems = problems.join(grades, on="problem_id", how="semi", maintain_order="left")
    credit = pl.when(IS_JUDGED).then(credit_of(grades))
    labels = {
        name: pl.lit(value) for name in ("benchmark", "policy", "step") if (value := getattr(role, name)) is not None
    }
    for some in problems.sort("problem_id").iter_slices(_PROBLEMS_AT_ONCE):
        part = run.texts(samples, some).join(grades, on=["problem_id", "index"], how="left").sort("problem_id", "index")
        yield _with_problems(part.with_columns(reward=credit, **labels).drop(PARTIAL, strict=False), some)


def as_rows(answers: pl.DataFrame) -> list[dict[str, Any]]:
    """With the tables that are stored as JSON."""
    tables = ("columns", "functions")
    return [row | {name: json.loads(row.get(name) or "{}") for name in tables} for row in answers.to_dicts()]


def _with_problems(answers: pl.DataFrame, problems: pl.DataFrame) -> pl.DataFrame:
    shown = problems.select("problem_id", "problem", "columns", "source", gold="answer")
    return answers.join(shown, on="problem_id", maintain_order="left")
