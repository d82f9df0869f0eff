"""The stages that grade stored samples: into the difficulty table, or into a benchmark's scores."""

from abc import abstractmethod
from pathlib import Path
from typing import Any

import polars as pl

from sgpo_core.curriculum.difficulty import difficulty_table
from sgpo_core.evaluation.scores import score
from sgpo_core.pipeline.run import Run
from sgpo_core.pipeline.samples import SamplesStage
from sgpo_core.pipeline.stage import Outcome, Stage
from sgpo_core.rewards import Attempt, Grade, verifier_identity
from sgpo_core.store.digests import table_digest

GRADES, DIFFICULTY = "grades.parquet", "difficulty.parquet"

_CHECK_EVERY = 512


class GradesStage(Stage):
    def __init__(self, run: Run, name: str, samples: Outcome) -> None:
        super().__init__(run, name, [samples])
        assert isinstance(samples.stage, SamplesStage)
        self.samples = samples.stage

    def settings(self) -> dict[str, Any]:
        return {"reward": verifier_identity(self.run.settings.reward)}

    def inputs(self) -> dict[str, Any]:
        problems = self.samples.problems
        return {"samples": self.samples.key, "golds": problems.golds_digest(problems.frame)}

    def build(self, folder: Path) -> dict[str, Any]:
        grader = self.run.grader
        samples = self.samples.read(["problem_id", "index", "text", "finished", "tokens", "prompt_tokens"])
        golds = {
            row[0]: row[1:] for row in self.samples.problems.frame.select("problem_id", "answer", "columns").rows()
        }
        grades: list[Grade] = []
        for chunk in samples.select("problem_id", "index", "text", "finished").iter_slices(_CHECK_EVERY):
            futures = [
                self.samples.early_grades.get((problem_id, index))
                or grader.submit(Attempt(text, golds[problem_id][0], finished, golds[problem_id][1]))
                for problem_id, index, text, finished in chunk.iter_rows()
            ]
            grades += [future.result() for future in futures]
            if any(grade.verdict in ("timeout", "error") for grade in grades[-len(chunk) :]):
                grader.check(grades)
            self.run.events.progress(self.name, len(grades), len(samples))
        self.samples.early_grades.clear()
        graded = samples.drop("text", "device_seconds").with_columns(
            verdict=pl.Series([str(grade.verdict) for grade in grades]),
            answer=pl.Series([grade.answer for grade in grades], dtype=pl.String),
        )
        graded.write_parquet(folder / GRADES)
        return {"verdicts": dict(graded["verdict"].value_counts(sort=True).rows())} | self.summarise(graded, folder)

    @abstractmethod
    def summarise(self, graded: pl.DataFrame, folder: Path) -> dict[str, Any]: ...


class ProfileStage(GradesStage):
    kind = "profile"

    def summarise(self, graded: pl.DataFrame, folder: Path) -> dict[str, Any]:
        table = difficulty_table(graded)
        table.write_parquet(folder / DIFFICULTY)
        return {"table": table_digest(table, "problem_id", "successes", "samples")}


class EvaluationStage(GradesStage):
    kind = "evaluation"

    def summarise(self, graded: pl.DataFrame, folder: Path) -> dict[str, Any]:
        return {"score": score(graded)}


def read_difficulty(profile: Outcome) -> pl.DataFrame:
    return pl.read_parquet(profile.artifact.path / DIFFICULTY, glob=False)
