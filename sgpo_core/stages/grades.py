"""The stages that grade stored samples: into the difficulty table, a benchmark's scores, or a teacher's answers."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any

import polars as pl

from sgpo_core.curriculum.difficulty import difficulty_table
from sgpo_core.errors import InputError
from sgpo_core.evaluation.scores import PARTIAL, score
from sgpo_core.rewards.grade import Grade, Verdict
from sgpo_core.rl.trajectory import EpisodeRecord
from sgpo_core.stages.grading import Grading
from sgpo_core.stages.keys import KeyedBy
from sgpo_core.stages.log import Log
from sgpo_core.stages.made import Made
from sgpo_core.stages.overlap import left_out, left_out_digest
from sgpo_core.stages.shards import Shards, read_shard_grades
from sgpo_core.stages.stage import FAILURES, Facts, Stage
from sgpo_core.stages.subset import Subset
from sgpo_core.stages.workers import Workers
from sgpo_core.store.artifact import Artifact
from sgpo_core.store.digests import digest

GRADES, DIFFICULTY, ANSWERS = "grades.parquet", "difficulty.parquet", "answers.parquet"
_GRADE = pl.Schema({"verdict": pl.String, "answer": pl.String, PARTIAL: pl.Float64})
_MAY_PASS = (Verdict.TIMEOUT, Verdict.ERROR)

Known = dict[tuple[str, int], Grade]


@dataclass(frozen=True, eq=False)
class GradesStage(Stage):
    samples: Made
    problems: Annotated[Subset, KeyedBy(Subset.as_graded)]

    def build(self, folder: Path, workers: Workers, log: Log) -> Facts:
        problems, parts, done, beyond = self.problems, [], 0, 0
        grading, earlier = Grading(workers, problems), self._earlier_grades()

        @lru_cache(1)
        def known(shard: str) -> Known:
            file = workers.graded.get((shard, problems.parts[0].made.role.name))
            return earlier or (read_shard_grades(file) if file else {})

        kept = ("problem_id", "index", "finished", "tokens", "prompt_tokens")
        more = ["token_ids"] * problems.reads_rows + ["episode"] * bool(problems.episodes)
        for shard, part in self._shards.read(*kept, "text", *more):
            grades = self._grade(part, known(shard.key), grading)
            grading.check(problems, graded_problems := list(zip(part["problem_id"], grades, strict=True)))
            beyond += sum(self._is_beyond_range(*each) for each in graded_problems)
            rows = [(str(grade.verdict), grade.answer, grade.partial_credit) for grade in grades]
            parts.append(part.select(kept).hstack(pl.DataFrame(rows, _GRADE, orient="row")))
            log.progress(done := done + len(part), self.samples.cost.rollouts)
        graded = pl.concat(parts).sort("problem_id", "index")
        graded = graded if graded[PARTIAL].sum() else graded.drop(PARTIAL)
        graded.write_parquet(folder / GRADES)
        verdicts = dict(graded["verdict"].value_counts(sort=True).rows())
        # The failed episodes are the samples' to try again.
        failures = sum(verdicts.get(own, 0) for own in _MAY_PASS) - self.samples.facts[FAILURES]
        beyond += self.incomplete.facts["beyond_range"] if self.incomplete else 0
        return {"verdicts": verdicts, FAILURES: failures, "beyond_range": beyond} | self.summarise(graded, folder)

    @abstractmethod
    def summarise(self, graded: pl.DataFrame, folder: Path) -> Facts: ...

    def notes(self, artifact: Artifact, name: str) -> Iterator[str]:
        timeouts, errors = (artifact.facts["verdicts"].get(verdict, 0) for verdict in _MAY_PASS)
        if timeouts or errors:
            yield f"{name}: {timeouts} grading time-outs and {errors} errors. The same command tries those again."
        if declined := artifact.facts["verdicts"].get(Verdict.NOT_APPLICABLE):
            yield f"{name}: the verifier returned None for {declined:,} samples, which are left out."
        if beyond := artifact.facts["beyond_range"]:
            yield (
                f"{name}: {beyond:,} scores lie outside reward.score_range, and count as its nearer end. "
                "Set it to the scores of a wrong and of a right answer."
            )

    @property
    def _shards(self) -> Shards:
        return Shards.of(self.samples, self.problems.frame["prompt_key"])

    def _earlier_grades(self) -> Known:
        rows = pl.read_parquet(self.incomplete.path / GRADES, glob=False).to_dicts() if self.incomplete else []
        return {
            (row["problem_id"], row["index"]): Grade(
                Verdict(row["verdict"]), row["answer"], partial_credit=row.get(PARTIAL, 0.0)
            )
            for row in rows
        }

    def _grade(self, part: pl.DataFrame, known: Known, grading: Grading) -> list[Grade]:
        problem, futures = lru_cache(self.problems.problem), {}
        samples = part.select("problem_id", "index").rows()
        for place, sample in enumerate(samples):
            if sample not in known or known[sample].verdict in _MAY_PASS:
                row = part.row(place, named=True)
                episode = EpisodeRecord.load(row["episode"]) if "episode" in row else None
                attempt = problem(sample[0]).attempt(row["text"], row["finished"], row.get("token_ids", ()), episode)
                futures[sample] = grading.submit(attempt)
        return [futures[sample].result() if sample in futures else known[sample] for sample in samples]

    def _is_beyond_range(self, problem_id: str, grade: Grade) -> bool:
        verifier = self.problems.part_of(problem_id).stage.verifier
        wrong, right = verifier.settings.score_range
        return verifier.gives_numbers and grade.score is not None and not wrong <= grade.score <= right


class TableStage(GradesStage):
    kind = "profile"

    def summarise(self, graded: pl.DataFrame, folder: Path) -> Facts:
        difficulty_table(graded).write_parquet(folder / DIFFICULTY)
        return {}


class ScoresStage(GradesStage):
    kind = "evaluation"

    def summarise(self, graded: pl.DataFrame, folder: Path) -> Facts:
        return {"score": score(graded)}


@dataclass(frozen=True, eq=False)
class AnswersStage(GradesStage):
    """Keeps the shortest right answer to each problem."""

    kind = "answers"

    problems: Annotated[Subset, KeyedBy(lambda own: digest([own.as_graded(), own.rows_digest("problem", "history")]))]
    overlap: Annotated[Made | None, KeyedBy(left_out_digest)]

    def summarise(self, graded: pl.DataFrame, folder: Path) -> Facts:
        # An answer that was cut off may be graded right, but would teach the student to stop in mid-sentence.
        allowed = ~pl.col("problem_id").is_in(left_out(self.overlap))
        right = graded.filter("finished", pl.col("verdict") == "right", allowed)
        if right.is_empty():
            raise InputError(
                "The teacher finished no right answer, so there is nothing to teach. "
                "Raise sampling.max_tokens or distill.samples, or use easier problems."
            )
        shortest = right.sort("problem_id", "tokens", "index").unique("problem_id", keep="first", maintain_order=True)
        chosen, parts = (
            shortest.select("problem_id", "index", "tokens"),
            self._shards.read("problem_id", "index", "text"),
        )
        kept = pl.concat(chosen.join(part, on=["problem_id", "index"]) for _, part in parts).rename({"text": "answer"})
        problems = self.problems.frame.select("problem_id", "problem", "history", "row", "file", "source")
        kept.join(problems, on="problem_id").sort("problem_id").write_parquet(folder / ANSWERS)
        # Each problem counts once on both sides, or the shortest answers could seem the longer ones.
        typical = right.group_by("problem_id").agg(pl.mean("tokens")).sort("problem_id")
        lengths = {"right_tokens": typical["tokens"].mean(), "kept_tokens": kept["tokens"].mean()}
        return {"answers": {"problems": len(problems), "kept": len(kept), **lengths}}


# Tables and scores are worked out from the stored grades, so that a corrected formula reaches every run.


def read_difficulty(profile: Made) -> pl.DataFrame:
    return difficulty_table(profile.table(GRADES))


def read_score(evaluation: Made) -> dict[str, Any]:
    return evaluation.role.model_dump(include={"benchmark", "policy", "step"}) | score(evaluation.table(GRADES))
