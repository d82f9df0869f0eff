"""What each stage shows in the Prefect UI, whether it was cached or not."""

from typing import Any

import polars as pl
from prefect.artifacts import create_markdown_artifact

from sgpo_core.curriculum.difficulty import histogram
from sgpo_core.report import tables
from sgpo_core.stages.grades import EvaluationStage, ProfileStage, read_difficulty, read_score
from sgpo_core.stages.stage import Outcome, Stage
from sgpo_core.stages.step_log import STEPS

_STEP_COLUMNS = ("step", "reward", "mixed_groups", "length", "cut_offs", "loss", "entropy", "grad_norm", "seconds")


def publish(key: str, *shown: tables.Table) -> None:
    create_markdown_artifact("\n\n".join(table.markdown() for table in shown), key=key)


def summary(result: dict[str, Any]) -> None:
    publish("summary", *tables.result_tables(result), tables.stages_table(result["stages"]))


def answers(outcome: Outcome[Stage]) -> None:
    publish("answers", tables.answers_table(outcome.facts))


def merge(outcome: Outcome[Stage]) -> None:
    publish("merge", tables.merge_table(outcome.facts))


def difficulty(outcome: Outcome[ProfileStage]) -> None:
    publish("difficulty", tables.histogram_table(histogram(read_difficulty(outcome), outcome.stage.threshold)))


def plan(outcome: Outcome[Stage]) -> None:
    publish("plan", tables.plan_table(outcome.facts["plan"]))


def phase(outcome: Outcome[Stage]) -> None:
    steps = pl.read_parquet(outcome.artifact.path / STEPS, glob=False)
    if steps.is_empty():
        return
    shown = steps.select(_STEP_COLUMNS).gather_every(len(steps) // 100 + 1)
    rows = [["-" if value is None else f"{value:.5g}" for value in row] for row in shown.rows()]
    publish(outcome.stage.name, tables.Table(outcome.stage.name, _STEP_COLUMNS, rows))


def scores(outcome: Outcome[EvaluationStage]) -> None:
    score = read_score(outcome)
    policy = f"step{score['step']}" if score["policy"] == "step" else score["policy"]
    publish(f"scores-{policy}", tables.scores_table([score | {"policy": policy}]))
