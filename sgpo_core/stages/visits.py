"""The difficulty table as training leaves it, for a strategy that keeps it current."""

from dataclasses import dataclass
from pathlib import Path

import polars as pl

from sgpo_core.curriculum.difficulty import difficulty_table
from sgpo_core.evaluation.scores import PARTIAL, judged
from sgpo_core.stages.grades import DIFFICULTY, GRADES
from sgpo_core.stages.log import Log
from sgpo_core.stages.made import Made
from sgpo_core.stages.stage import Facts, Stage
from sgpo_core.stages.workers import Workers

FIRST_GRADES = "first_grades.parquet"


@dataclass(frozen=True, eq=False)
class VisitsStage(Stage):
    """Its table is from each problem's latest visit. It also keeps the first, where there was more than one."""

    kind, version = "profile", 3

    profile: Made | None
    phases: tuple[Made, ...]

    def build(self, folder: Path, workers: Workers, log: Log) -> Facts:
        visits = [phase.table(GRADES) for phase in self.phases]
        if self.profile:
            visits.append(self.profile.table(GRADES).with_columns(step=0))
        grades = pl.concat(visits, how="diagonal_relaxed").select(visits[0].columns).fill_null(0)
        grades = (grades if grades[PARTIAL].sum() else grades.drop(PARTIAL)).sort("problem_id", "step", "index")
        # A visit on which the verifier failed throughout says nothing.
        ends = judged(grades).group_by("problem_id").agg(first=pl.min("step"), last=pl.max("step"))
        grades, first, last = grades.join(ends, "problem_id", maintain_order="left"), pl.col("first"), pl.col("last")
        grades.filter(first < last, step=first).drop("first", "last").write_parquet(folder / FIRST_GRADES)
        (latest := grades.filter(step=last).drop("first", "last")).write_parquet(folder / GRADES)
        difficulty_table(latest).write_parquet(folder / DIFFICULTY)
        return {}
