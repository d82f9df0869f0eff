"""The difficulty table of a strategy that profiles as it trains: from each problem's first visit."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from sgpo_core.curriculum.difficulty import difficulty_table
from sgpo_core.evaluation.scores import PARTIAL
from sgpo_core.stages.grades import DIFFICULTY, GRADES
from sgpo_core.stages.stage import Outcome, Stage


@dataclass(frozen=True, eq=False)
class VisitsStage(Stage):
    kind = "profile"

    phases: Sequence[Outcome[Stage]]
    """Those of the first epoch."""
    threshold: float

    @property
    def after(self) -> Sequence[Outcome[Stage]]:
        return self.phases

    def settings(self) -> dict[str, Any]:
        return {}

    def inputs(self) -> dict[str, Any]:
        return {"phases": [phase.stage.key for phase in self.phases]}

    def build(self, folder: Path) -> dict[str, Any]:
        files = (phase.artifact.path / GRADES for phase in self.phases)
        grades = pl.concat((pl.read_parquet(file, glob=False) for file in files), how="diagonal")
        if PARTIAL in grades.columns and not grades[PARTIAL].sum():
            grades = grades.drop(PARTIAL)
        grades = grades.sort("problem_id", "index", maintain_order=True)
        grades.write_parquet(folder / GRADES)
        difficulty_table(grades).write_parquet(folder / DIFFICULTY)
        return {}
