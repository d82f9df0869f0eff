"""The stage that finds the training problems which a benchmark also has."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from sgpo_core.problems import find_overlap
from sgpo_core.stages.keys import KeyedBy
from sgpo_core.stages.log import Log
from sgpo_core.stages.made import Made
from sgpo_core.stages.problems import all_texts
from sgpo_core.stages.stage import Facts, Stage
from sgpo_core.stages.subset import Subset, all_problems
from sgpo_core.stages.workers import Workers
from sgpo_core.store.artifact import Artifact
from sgpo_core.store.digests import digest, table_digest


def texts_of(benchmarks: tuple[Made, ...]) -> list[str]:
    return sorted(benchmark.facts["texts"] for benchmark in benchmarks)


def _content_of(benchmarks: tuple[Made, ...]) -> str:
    return digest([texts_of(benchmarks), sorted(all_problems(benchmarks)["problem_id"])])


@dataclass(frozen=True, eq=False)
class OverlapStage(Stage):
    kind = "overlap"

    problems: Annotated[Subset, KeyedBy(lambda problems: table_digest(problems.frame, "problem_id"))]
    benchmarks: Annotated[tuple[Made, ...], KeyedBy(_content_of)]
    by_rows: bool = False
    """Whether a problem is its whole row, so that equal texts do not make two problems the same."""

    def build(self, folder: Path, workers: Workers, log: Log) -> Facts:
        if self.by_rows:
            held_out = set(all_problems(self.benchmarks)["problem_id"])
            return {"problem_ids": sorted(held_out.intersection(self.problems.frame["problem_id"]))}
        texts = [text for benchmark in self.benchmarks for text in all_texts(benchmark.path)]
        return {"problem_ids": sorted(find_overlap(self.problems.frame, texts))}

    def notes(self, artifact: Artifact, name: str) -> Iterator[str]:
        if count := len(artifact.facts["problem_ids"]):
            yield f"{count} training problems are also in a benchmark, and stay out of the plan."


def left_out(overlap: Made | None) -> list[str]:
    return list(overlap.facts["problem_ids"]) if overlap else []


def left_out_digest(overlap: Made | None) -> str | None:
    return digest(ids) if (ids := left_out(overlap)) else None
