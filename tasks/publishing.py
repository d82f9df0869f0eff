"""What each stage shows in the Prefect UI and the log, whether it was cached or not."""

import polars as pl
from prefect.artifacts import create_markdown_artifact

from sgpo_core.curriculum.difficulty import histogram
from sgpo_core.pipeline.grades import read_difficulty
from sgpo_core.pipeline.plans import announce_empty_buckets
from sgpo_core.pipeline.problems import DROPPED
from sgpo_core.pipeline.stage import Outcome
from sgpo_core.pipeline.step_log import STEPS
from sgpo_core.report.tables import Table, answers_table, difficulty_table, plan_table, scores_table

_STEP_COLUMNS = ("step", "reward", "mixed_groups", "length", "cut_offs", "loss", "entropy", "grad_norm", "seconds")


def publish(key: str, *tables: Table) -> None:
    create_markdown_artifact("\n\n".join(table.markdown() for table in tables), key=key)


def problems(outcome: Outcome) -> None:
    facts, say = outcome.facts, outcome.stage.run.events.say
    if facts["problems"] < facts["read"]:
        reasons = {"duplicates": facts["duplicates"], "filtered out": facts["filtered"]} | facts["dropped"]
        counts = ", ".join(f"{reason}: {count}" for reason, count in reasons.items() if count)
        where = f" See {outcome.artifact.path / DROPPED}" if facts["dropped"] else ""
        say(f"{outcome.stage.name}: kept {facts['problems']} of {facts['read']} rows ({counts}).{where}")
    for note in facts["notes"]:
        say(f"{outcome.stage.name}: {note}")


def overlap(outcome: Outcome) -> None:
    if count := len(outcome.facts["problem_ids"]):
        outcome.stage.run.events.say(f"{count} training problems are also in a benchmark, and stay out of the plan.")


def answers(outcome: Outcome) -> None:
    _warn_of_failures(outcome)
    publish("answers", answers_table(outcome.facts))


def difficulty(outcome: Outcome) -> None:
    _warn_of_failures(outcome)
    threshold = outcome.stage.run.settings.plan.threshold
    publish("difficulty", difficulty_table(histogram(read_difficulty(outcome), threshold)))


def plan(outcome: Outcome) -> None:
    announce_empty_buckets(outcome)
    publish("plan", plan_table(outcome.facts["plan"]))


def phase(outcome: Outcome) -> None:
    steps = pl.read_parquet(outcome.artifact.path / STEPS, glob=False)
    shown = steps.select(_STEP_COLUMNS).gather_every(len(steps) // 100 + 1)
    rows = [["-" if value is None else f"{value:.5g}" for value in row] for row in shown.rows()]
    publish(outcome.stage.name, Table(outcome.stage.name, _STEP_COLUMNS, rows))


def scores(outcome: Outcome) -> None:
    _warn_of_failures(outcome)
    _, policy, benchmark = outcome.stage.name.split("-", 2)
    score = outcome.facts["score"] | {"benchmark": benchmark, "policy": policy}
    publish(f"scores-{policy}", scores_table([score]))


def _warn_of_failures(outcome: Outcome) -> None:
    timeouts, errors = (outcome.facts["verdicts"].get(verdict, 0) for verdict in ("timeout", "error"))
    if timeouts or errors:
        outcome.stage.run.events.say(f"{outcome.stage.name}: {timeouts} grading time-outs and {errors} errors.")
