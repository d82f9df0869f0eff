"""The stages that grade stored samples: into the difficulty table, a benchmark's scores, or a teacher's answers."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import polars as pl

from sgpo_core.curriculum.difficulty import difficulty_table
from sgpo_core.errors import InputError
from sgpo_core.evaluation.scores import PARTIAL, score
from sgpo_core.rewards.grade import Grade
from sgpo_core.rl.trajectory import EpisodeRecord
from sgpo_core.stages.grading import Grading
from sgpo_core.stages.samples import SamplesStage
from sgpo_core.stages.stage import Made, Outcome, Stage
from sgpo_core.stages.subset import OverlapStage, left_out
from sgpo_core.store.artifact import Artifact
from sgpo_core.store.digests import table_digest

GRADES, DIFFICULTY, ANSWERS = "grades.parquet", "difficulty.parquet", "answers.parquet"
_GRADE = pl.Schema({"verdict": pl.String, "answer": pl.String, PARTIAL: pl.Float64})


@dataclass(frozen=True, eq=False)
class GradesStage(Stage):
    """Every command may build it, since it needs no model. So new rules keep nobody from an export or a report."""

    samples: Outcome[SamplesStage]

    @property
    def after(self) -> Sequence[Outcome[Stage]]:
        return [self.samples]

    def settings(self) -> dict[str, Any]:
        return {"reward": self.samples.stage.problems.verifiers()}

    def inputs(self) -> dict[str, Any]:
        samples = self.samples.stage
        return {"samples": samples.key, "golds": samples.problems.golds_digest(samples.problems.frame)}

    def build(self, folder: Path) -> dict[str, Any]:
        samples, parts, done, beyond = self.samples.stage, [], 0, 0
        grading, known = Grading(self.workspace, samples.problems), lru_cache(1)(lambda _: samples.grades(shard))
        kept = ("problem_id", "index", "finished", "tokens", "prompt_tokens")
        more = ["token_ids"] * samples.problems.reads_rows + ["episode"] * bool(samples.problems.environment())
        for shard, part in samples.read(*kept, "text", *more):
            grades = self._grade(part, known(shard.name), grading)
            grading.check(samples.problems, graded_problems := list(zip(part["problem_id"], grades, strict=True)))
            beyond += sum(self._is_beyond_range(*each) for each in graded_problems)
            rows = [(str(grade.verdict), grade.answer, grade.partial_credit) for grade in grades]
            parts.append(part.select(kept).hstack(pl.DataFrame(rows, _GRADE, orient="row")))
            self.workspace.events.progress(self.name, done := done + len(part), self.samples.cost.rollouts)
        graded = pl.concat(parts).sort("problem_id", "index")
        graded = graded if graded[PARTIAL].sum() else graded.drop(PARTIAL)
        graded.write_parquet(folder / GRADES)
        facts = {"verdicts": dict(graded["verdict"].value_counts(sort=True).rows())}
        return facts | ({"beyond_range": beyond} if beyond else {}) | self.summarise(graded, folder)

    @abstractmethod
    def summarise(self, graded: pl.DataFrame, folder: Path) -> dict[str, Any]: ...

    def notes(self, artifact: Artifact) -> Iterator[str]:
        timeouts, errors = (artifact.facts["verdicts"].get(verdict, 0) for verdict in ("timeout", "error"))
        if timeouts or errors:
            yield f"{self.name}: {timeouts} grading time-outs and {errors} errors."
        if declined := artifact.facts["verdicts"].get("not_applicable"):
            yield f"{self.name}: the verifier returned None for {declined:,} samples, which are left out."
        if beyond := artifact.facts.get("beyond_range"):
            yield (
                f"{self.name}: {beyond:,} scores lie outside reward.score_range, and count as its nearer end. "
                "Set it to the scores of a wrong and of a right answer."
            )

    def _grade(self, part: pl.DataFrame, known: dict[tuple[str, int], Grade], grading: Grading) -> list[Grade]:
        if known:
            return [known[row] for row in part.select("problem_id", "index").rows()]
        problems = {name: self.samples.stage.problems.problem(name) for name in part["problem_id"].unique()}
        futures = []
        for row in part.to_dicts():
            answer = row["text"], row["finished"], row.get("token_ids", ())
            episode = EpisodeRecord.load(row["episode"]) if "episode" in row else None
            futures.append(grading.submit(problems[row["problem_id"]].attempt(*answer, episode)))
        return [future.result() for future in futures]

    def _is_beyond_range(self, problem_id: str, grade: Grade) -> bool:
        verifier = self.samples.stage.problems.stage_of(problem_id).verifier
        wrong, right = verifier.settings.score_range
        return verifier.gives_numbers and grade.score is not None and not wrong <= grade.score <= right


@dataclass(frozen=True, eq=False)
class ProfileStage(GradesStage):
    kind = "profile"

    threshold: float
    """For showing the table in buckets. The table does not depend on it."""

    def summarise(self, graded: pl.DataFrame, folder: Path) -> dict[str, Any]:
        difficulty_table(graded).write_parquet(folder / DIFFICULTY)
        return {}


@dataclass(frozen=True, eq=False)
class EvaluationStage(GradesStage):
    kind = "evaluation"

    benchmark: str
    policy: str
    """base, final, or step along the way. In distillation: teacher, untaught or student."""
    step: int | None

    def summarise(self, graded: pl.DataFrame, folder: Path) -> dict[str, Any]:
        return {"score": score(graded)}


@dataclass(frozen=True, eq=False)
class AnswersStage(GradesStage):
    """Keeps the shortest right answer to each problem."""

    kind = "answers"

    overlap: Outcome[OverlapStage] | None

    def inputs(self) -> dict[str, Any]:
        problems = table_digest(self.samples.stage.problems.frame, "problem", "history")
        return super().inputs() | {"problems": problems, "left_out": left_out(self.overlap)}

    def summarise(self, graded: pl.DataFrame, folder: Path) -> dict[str, Any]:
        # An answer that was cut off may be graded right, but would teach the student to stop in mid-sentence.
        allowed = ~pl.col("problem_id").is_in(left_out(self.overlap))
        right = graded.filter("finished", pl.col("verdict") == "right", allowed)
        if right.is_empty():
            raise InputError(
                "The teacher finished no right answer, so there is nothing to teach. "
                "Raise sampling.max_tokens or distill.samples, or use easier problems."
            )
        shortest = right.sort("problem_id", "tokens", "index").unique("problem_id", keep="first", maintain_order=True)
        kept = self.samples.stage.texts(shortest.select("problem_id", "index", "tokens")).rename({"text": "answer"})
        problems = self.samples.stage.problems.frame.select("problem_id", "problem", "history", "row", "file", "source")
        kept.join(problems, on="problem_id").sort("problem_id").write_parquet(folder / ANSWERS)
        # Each problem counts once on both sides, or the shortest answers could seem the longer ones.
        typical = right.group_by("problem_id").agg(pl.mean("tokens")).sort("problem_id")
        lengths = {"right_tokens": typical["tokens"].mean(), "kept_tokens": kept["tokens"].mean()}
        return {"problems": len(problems), "kept": len(kept), **lengths}


# Tables and scores are worked out from the stored grades, so that a corrected formula also reaches old artifacts.


def read_grades(graded: Made) -> pl.DataFrame:
    return pl.read_parquet(graded.artifact.path / GRADES, glob=False)


def read_difficulty(profile: Made) -> pl.DataFrame:
    return difficulty_table(read_grades(profile))


def read_score(evaluation: Outcome[EvaluationStage]) -> dict[str, Any]:
    stage = evaluation.stage
    return {"benchmark": stage.benchmark, "policy": stage.policy, "step": stage.step} | score(read_grades(evaluation))
