"""What each stage shows in the Prefect UI, whether it was cached or not."""

import polars as pl
from prefect.artifacts import create_markdown_artifact

from sgpo_core.curriculum.difficulty import histogram
from sgpo_core.report.tables import Table, answers_table, difficulty_table, plan_table, scores_table
from sgpo_core.stages.grades import EvaluationStage, ProfileStage, read_difficulty, read_score
from sgpo_core.stages.stage import Outcome, Stage
from sgpo_core.stages.step_log import STEPS

_STEP_COLUMNS = ("step", "reward", "mixed_groups", "length", "cut_offs", "loss", "entropy", "grad_norm", "seconds")


def publish(key: str, *tables: Table) -> None:
    create_markdown_artifact("\n\n".join(table.markdown() for table in tables), key=key)


def answers(outcome: Outcome[Stage]) -> None:
    publish("answers", answers_table(outcome.facts))


def difficulty(outcome: Outcome[ProfileStage]) -> None:
    publish("difficulty", difficulty_table(histogram(read_difficulty(outcome), outcome.stage.threshold)))


def plan(outcome: Outcome[Stage]) -> None:
    publish("plan", plan_table(outcome.facts["plan"]))


def phase(outcome: Outcome[Stage]) -> None:
    steps = pl.read_parquet(outcome.artifact.path / STEPS, glob=False)
    shown = steps.select(_STEP_COLUMNS).gather_every(len(steps) // 100 + 1)
    rows = [["-" if value is None else f"{value:.5g}" for value in row] for row in shown.rows()]
    publish(outcome.stage.name, Table(outcome.stage.name, _STEP_COLUMNS, rows))


def scores(outcome: Outcome[EvaluationStage]) -> None:
    score = read_score(outcome)
    policy = f"step{score['step']}" if score["policy"] == "step" else score["policy"]
    publish(f"scores-{policy}", scores_table([score | {"policy": policy}]))
