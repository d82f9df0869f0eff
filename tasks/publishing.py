"""What each stage shows in the Prefect UI, whether it was cached or not."""

from typing import Any

import polars as pl
from prefect.artifacts import create_markdown_artifact

from sgpo_core.config.plan import PlanSettings
from sgpo_core.curriculum.difficulty import histogram
from sgpo_core.report import tables
from sgpo_core.stages.grades import read_difficulty, read_score
from sgpo_core.stages.made import Made
from sgpo_core.stages.phase import PhaseStage
from sgpo_core.stages.rollouts import SCHEMA, read_rollouts
from sgpo_core.stages.stage import Stage
from sgpo_core.stages.step_log import STEPS
from sgpo_core.store.store import Store
from sgpo_core.text import markdown_text

_ROLLOUTS_SHOWN, _LONGEST_TEXT = 16, 600
_STEP_COLUMNS = ("step", "reward", "mixed_groups", "length", "cut_offs", "loss", "entropy", "grad_norm", "seconds")


def publish(key: str, description: str, *shown: tables.Table) -> None:
    create_markdown_artifact("\n\n".join(table.markdown() for table in shown), key, markdown_text(description))


def summary(result: dict[str, Any]) -> None:
    places = [(name, result[name]) for name in ("model", "report") if result.get(name)]
    shown = [*tables.result_tables(result), tables.stages_table(result["stages"])]
    where = [tables.Table("Files", ("", "path"), places)] if places else []
    publish("summary", "Results, costs and files", *where, *shown)
    if model := result.get("model"):
        publish("model", f"The trained model is in {model}", tables.Table("Trained model", ("folder",), [(model,)]))


def answers(made: Made) -> None:
    publish("answers", "The teacher's answers", tables.answers_table(made.facts["answers"]))


def merge(made: Made) -> None:
    publish("merge", "Each α that was tried", tables.merge_table(made.facts))


def difficulty(planning: PlanSettings, made: Made) -> None:
    rows = histogram(read_difficulty(made), planning.threshold)
    table = tables.histogram_table(rows if planning.method.plans_by_bucket else tables.as_learnable(rows))
    key = "difficulty" if made.role.part == "profile" else made.role.name
    publish(key, "Problems by their pass rates", table)


def plan(made: Made) -> None:
    publish("plan", "The phases of training", tables.plan_table(made.facts["plan"]))


def phase(stage: Stage, made: Made) -> None:
    steps = made.table(STEPS)
    if steps.is_empty():
        return
    shown = steps.select(_STEP_COLUMNS).gather_every(len(steps) // 100 + 1)
    rows = [["-" if value is None else f"{value:.5g}" for value in row] for row in shown.rows()]
    publish(
        made.role.name,
        "Its steps and last answers",
        tables.Table(made.role.name, _STEP_COLUMNS, rows),
        *([_rollouts(stage, made)] if isinstance(stage, PhaseStage) else ()),
    )


def _rollouts(stage: PhaseStage, phase: Made) -> tables.Table:
    parts = read_rollouts(Store(phase.path.parents[1]), phase.identity(), phase.facts["last_step"])
    last = pl.concat([pl.DataFrame(schema=SCHEMA), *parts]).tail(_ROLLOUTS_SHOWN)
    rows = []
    for own in last.to_dicts():
        problem, reward = stage.problems.row(own["problem_id"]), "-" if own["reward"] is None else f"{own['reward']:g}"
        texts = (_end_of(text) for text in (problem["problem"], problem["answer"], own["text"]))
        rows.append((own["step"], *texts, own["verdict"], reward))
    return tables.Table("What the model wrote", ("step", "problem", "gold", "answer", "verdict", "reward"), rows)


def _end_of(text: str) -> str:
    return text if len(text) <= _LONGEST_TEXT else f"…{text[-_LONGEST_TEXT:]}"


def scores(made: Made) -> None:
    score = read_score(made)
    # Those along the way are in the log as they come, and together in the summary.
    if (policy := score["policy"]) != "step":
        publish(
            f"scores-{policy}",
            f"avg@{score['k']} {score['avg']:.3f} on {score['benchmark']}",
            tables.scores_table([score]),
        )
