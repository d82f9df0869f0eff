"""The stage that makes the plan."""

from pathlib import Path
from typing import Any

import polars as pl

from sgpo_core.curriculum.difficulty import advice, histogram, read_table
from sgpo_core.curriculum.plan import Plan, sgpo_plan, uniform_plan
from sgpo_core.errors import InputError
from sgpo_core.pipeline.grades import read_difficulty
from sgpo_core.pipeline.problems import Problems
from sgpo_core.pipeline.run import Run
from sgpo_core.pipeline.stage import Outcome, Stage
from sgpo_core.store.digests import file_digest, table_digest

PLAN = "plan.parquet"


class PlanStage(Stage):
    kind = "plan"

    def __init__(
        self, run: Run, name: str, problems: Problems, profile: Outcome | None, overlap: Outcome | None
    ) -> None:
        super().__init__(run, name, [profile or problems.outcome, *filter(None, [overlap])])
        self._problems, self._profile, self._overlap = problems, profile, overlap

    def settings(self) -> dict[str, Any]:
        return _plan_settings(self.run)

    def inputs(self) -> dict[str, Any]:
        if self._profile:
            return {"table": self._profile.facts["table"], "left_out": self._left_out()}
        return {"problems": table_digest(self._problems.frame, "problem_id"), "left_out": self._left_out()}

    def build(self, folder: Path) -> dict[str, Any]:
        table = read_difficulty(self._profile) if self._profile else self._problems.frame
        table = table.filter(~pl.col("problem_id").is_in(self._left_out()))
        if table.is_empty():
            raise InputError(
                "Every training problem is also in a benchmark. Use other problems, or set data.keep_overlap=true."
            )
        return _write_plan(self.run, table, folder) | {"left_out": len(self._left_out())}

    def _left_out(self) -> list[str]:
        return list(self._overlap.facts["problem_ids"]) if self._overlap else []


class TablePlanStage(Stage):
    """From a table that the user brings."""

    kind = "plan"

    def __init__(self, run: Run, table: Path) -> None:
        super().__init__(run, "plan")
        self._table = table

    def settings(self) -> dict[str, Any]:
        return _plan_settings(self.run)

    def inputs(self) -> dict[str, Any]:
        if not self._table.is_file():
            raise InputError(f"The table {self._table} does not exist.")
        return {"file": file_digest(self._table)}

    def build(self, folder: Path) -> dict[str, Any]:
        return _write_plan(self.run, read_table(self._table), folder)


def read_plan(plan: Outcome) -> pl.DataFrame:
    return pl.read_parquet(plan.artifact.path / PLAN, glob=False)


def announce_empty_buckets(outcome: Outcome) -> None:
    for size in outcome.facts.get("empty_buckets", ()):
        outcome.stage.run.events.say(f"The G = {size} bucket is empty, so that phase is skipped.")


def _plan_settings(run: Run) -> dict[str, Any]:
    plan = run.settings.plan
    read = {"epochs"}
    if plan.profiles:
        read |= {"alpha", "threshold", "redraw_unsolved", "curriculum", "adaptive_groups", "filter"}
    if not (plan.profiles and plan.adaptive_groups):
        read.add("group_size")
    return {"seed": run.settings.seed, "plan": plan.model_dump(include=read)}


def _write_plan(run: Run, table: pl.DataFrame, folder: Path) -> dict[str, Any]:
    settings, seed = run.settings.plan, run.settings.seed
    facts: dict[str, Any] = {}
    plan: Plan
    if settings.profiles:
        plan = sgpo_plan(table, settings, seed)
        if plan.rows.is_empty():
            raise InputError(f"There is nothing to learn from: {advice(table, settings.threshold)}")
        facts = {"histogram": histogram(table, settings.threshold), "empty_buckets": plan.empty_buckets}
    else:
        plan = uniform_plan(table["problem_id"], settings, seed)
    plan.rows.write_parquet(folder / PLAN)
    return facts | {"plan": plan.summary()}
