"""The stages that make the plan."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from sgpo_core.config.settings import PlanSettings
from sgpo_core.curriculum.difficulty import advice, histogram, read_table
from sgpo_core.curriculum.plan import make_plan
from sgpo_core.errors import InputError
from sgpo_core.stages.grades import ProfileStage, read_difficulty
from sgpo_core.stages.problems import OverlapStage, Problems, left_out
from sgpo_core.stages.stage import Outcome, Stage
from sgpo_core.store.artifact import Artifact
from sgpo_core.store.digests import file_digest, table_digest

PLAN = "plan.parquet"


@dataclass(frozen=True, eq=False)
class Planning(Stage):
    kind = "plan"

    plan: PlanSettings
    seed: int

    def settings(self) -> dict[str, Any]:
        read = {"epochs"}
        if self.plan.profiles:
            read |= {"alpha", "threshold", "redraw_unsolved", "curriculum", "adaptive_groups", "filter"}
        if not (self.plan.profiles and self.plan.adaptive_groups):
            read.add("group_size")
        return {"seed": self.seed, "plan": self.plan.model_dump(include=read)}

    def write(self, table: pl.DataFrame, folder: Path) -> dict[str, Any]:
        plan, threshold = make_plan(table, self.plan, self.seed), self.plan.threshold
        if plan.rows.is_empty():
            raise InputError(f"There is nothing to learn from: {advice(table, threshold)}")
        plan.rows.write_parquet(folder / PLAN)
        if not self.plan.profiles:
            return {"plan": plan.summary()}
        return {"histogram": histogram(table, threshold), "empty_buckets": plan.empty_buckets, "plan": plan.summary()}

    def answer_lengths(self) -> dict[str, float]:
        """The mean tokens of each problem's answers, where a profile tells."""
        return {}

    def notes(self, artifact: Artifact) -> Iterator[str]:
        for size in artifact.facts.get("empty_buckets", ()):
            yield f"The G = {size} bucket is empty, so that phase is skipped."


@dataclass(frozen=True, eq=False)
class PlanStage(Planning):
    problems: Problems
    profile: Outcome[ProfileStage] | None
    overlap: Outcome[OverlapStage] | None

    @property
    def after(self) -> Sequence[Outcome[Stage]]:
        return [self.profile or self.problems.outcome, *filter(None, [self.overlap])]

    def inputs(self) -> dict[str, Any]:
        if self.profile:
            own = {"table": table_digest(read_difficulty(self.profile), "problem_id", "successes", "samples")}
        else:
            own = {"problems": table_digest(self.problems.frame, "problem_id")}
        return {**own, "left_out": left_out(self.overlap)}

    def answer_lengths(self) -> dict[str, float]:
        if not self.profile:
            return {}
        return dict(read_difficulty(self.profile).select("problem_id", pl.col("tokens") / pl.col("samples")).rows())

    def build(self, folder: Path) -> dict[str, Any]:
        table = read_difficulty(self.profile) if self.profile else self.problems.frame
        table = table.filter(~pl.col("problem_id").is_in(left_out(self.overlap)))
        if table.is_empty():
            raise InputError(
                "Every training problem is also in a benchmark. Use other problems, or set data.keep_overlap=true."
            )
        return self.write(table, folder) | {"left_out": len(left_out(self.overlap))}


@dataclass(frozen=True, eq=False)
class TablePlanStage(Planning):
    """From a table that the user brings."""

    table: Path

    def inputs(self) -> dict[str, Any]:
        if not self.table.is_file():
            raise InputError(f"The table {self.table} does not exist.")
        return {"file": file_digest(self.table)}

    def build(self, folder: Path) -> dict[str, Any]:
        return self.write(read_table(self.table), folder)


def read_plan(plan: Outcome[Planning]) -> pl.DataFrame:
    return pl.read_parquet(plan.artifact.path / PLAN, glob=False)
