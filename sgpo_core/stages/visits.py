"""The difficulty table of a strategy that profiles as it trains: from each problem's first visit."""

from dataclasses import dataclass
from pathlib import Path

import polars as pl

from sgpo_core.curriculum.difficulty import difficulty_table
from sgpo_core.evaluation.scores import PARTIAL
from sgpo_core.stages.grades import DIFFICULTY, GRADES
from sgpo_core.stages.log import Log
from sgpo_core.stages.made import Made
from sgpo_core.stages.stage import Facts, Stage
from sgpo_core.stages.workers import Workers


@dataclass(frozen=True, eq=False)
class VisitsStage(Stage):
    kind = "profile"

    phases: tuple[Made, ...]
    """Those of the first epoch."""

    def build(self, folder: Path, workers: Workers, log: Log) -> Facts:
        grades = pl.concat((phase.table(GRADES) for phase in self.phases), how="diagonal")
        grades = (grades if grades[PARTIAL].sum() else grades.drop(PARTIAL)).sort(
            "problem_id", "index", maintain_order=True
        )
        grades.write_parquet(folder / GRADES)
        difficulty_table(grades).write_parquet(folder / DIFFICULTY)
        return {}
