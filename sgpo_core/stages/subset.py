"""The problems that a run works on, and those of them that a benchmark also has."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import polars as pl

from sgpo_core.problems import find_overlap, messages_for, prefill_for, source_name, take
from sgpo_core.rewards.grade import Origin
from sgpo_core.rl.trajectory import Problem
from sgpo_core.stages.problems import PROBLEMS, ProblemsStage, all_texts
from sgpo_core.stages.stage import Made, Outcome, Stage
from sgpo_core.store.artifact import Artifact
from sgpo_core.store.digests import digest, table_digest


def all_problems(sources: Mapping[str, Made]) -> pl.DataFrame:
    """With each problem's `source`. One that an earlier source has too is a problem of its own."""
    files = {name: pl.read_parquet(part.artifact.path / PROBLEMS, glob=False) for name, part in sources.items()}
    whole = pl.concat((rows.with_columns(source=pl.lit(name)) for name, rows in files.items()), how="diagonal")
    if len(sources) > 1 and len(again := (~whole["problem_id"].is_first_distinct()).arg_true()):
        for column in ("problem_id", "prompt_key"):
            own = [digest(row)[: len(row[0])] for row in whole[again].select(column, "source").rows()]
            whole = whole.with_columns(whole[column].scatter(again, own))
    return whole


@dataclass(frozen=True, eq=False)
class Problems:
    """The seeded subset of each source's problems, sorted so that a file's order has no effect."""

    parts: Sequence[Outcome[ProblemsStage]]
    """One for each source."""
    limit: int | None
    only: Callable[[], pl.Series] | None = None
    """The ids of a part of that subset. A dry run may not know them."""
    controllers: tuple[str, ...] = ()

    @cached_property
    def sources(self) -> dict[str, ProblemsStage]:
        return {source_name(part.stage.source): part.stage for part in self.parts}

    @property
    def whole(self) -> pl.DataFrame:
        return all_problems(dict(zip(self.sources, self.parts, strict=True)))

    @cached_property
    def frame(self) -> pl.DataFrame:
        seed = self.parts[0].stage.seed
        frame = pl.concat(take(rows, self.limit, seed) for rows in self.whole.partition_by("source")).sort("problem_id")
        return frame.filter(pl.col("problem_id").is_in(self.only().implode())) if self.only else frame

    @property
    def reads_rows(self) -> bool:
        """Whether a verifier may ask for anything of a row or an answer."""
        return not all(stage.needs.gold for stage in self.sources.values())

    def environment(self) -> dict[str, Any]:
        """For keys. It is empty for one question with one answer."""
        stage = self.parts[0].stage
        own = stage.environment.identity(self.controllers)
        # It also bounds the prompts that an episode makes.
        return own and own | {"max_prompt_tokens": stage.max_prompt_tokens}

    def verifiers(self, **overrides: Any) -> dict[str, Any]:
        """For keys."""
        identities = {name: stage.verifier.identity() | overrides for name, stage in self.sources.items()}
        return identities if len(identities) > 1 else identities.popitem()[1]

    def golds_digest(self, rows: pl.DataFrame) -> str:
        """Of all that the verifiers read in these rows, beside the prompt."""
        columns = ["columns"] if any(stage.verifier.function for stage in self.sources.values()) else []
        columns += ["record"] if self.reads_rows else []
        return table_digest(rows, "answer", *columns, *(["source"] if self.reads_rows or self.parts[1:] else []))

    def row(self, problem_id: str) -> dict[str, Any]:
        return self.frame.row(self._places[problem_id], named=True)

    def stage_of(self, problem_id: str) -> ProblemsStage:
        return self.sources[self.frame["source"][self._places[problem_id]]]

    def problem(self, problem_id: str) -> Problem:
        row = self.row(problem_id)
        stage, record = self.sources[row["source"]], row.get("record")
        prompt, place = stage.needs.prompt, f"{row['file'] or stage.source.path}, row {row['row']}"
        messages = messages_for(row["problem"], row["history"], prompt) if record or self._has_episodes else ()
        whole = (record, self._names, messages, row["prompt_ids"]) if messages else ()
        origin = Origin(stage.name, row["source"], place, prefill_for(row["history"], prompt), *whole)
        return Problem(problem_id, row["prompt_ids"], row["problem"], row["answer"], row["columns"], origin=origin)

    @cached_property
    def _has_episodes(self) -> bool:
        return bool(self.environment())

    @cached_property
    def _places(self) -> dict[str, int]:
        return {problem_id: place for place, problem_id in enumerate(self.frame["problem_id"])}

    @cached_property
    def _names(self) -> list[str]:
        return list(dict.fromkeys(name for part in self.parts for name in part.facts.get("names", ())))


@dataclass(frozen=True, eq=False)
class OverlapStage(Stage):
    kind = "overlap"

    train: Problems
    benchmarks: Sequence[Outcome[ProblemsStage]]

    @property
    def after(self) -> Sequence[Outcome[Stage]]:
        return [*self.train.parts, *self.benchmarks]

    def settings(self) -> dict[str, Any]:
        return {}

    def inputs(self) -> dict[str, Any]:
        return {
            "problems": table_digest(self.train.frame, "problem_id"),
            "benchmarks": sorted(benchmark.facts["texts"] for benchmark in self.benchmarks),
        } | (
            {"rows": sorted(own.stage.key for own in self.benchmarks)}
            if self.train.parts[0].stage.needs.is_the_row
            else {}
        )

    def build(self, folder: Path) -> dict[str, Any]:
        if self.train.parts[0].stage.needs.is_the_row:
            held_out = set(all_problems({own.stage.name: own for own in self.benchmarks})["problem_id"])
            return {"problem_ids": sorted(held_out.intersection(self.train.frame["problem_id"]))}
        texts = [text for benchmark in self.benchmarks for text in all_texts(benchmark.artifact.path)]
        return {"problem_ids": sorted(find_overlap(self.train.frame, texts))}

    def notes(self, artifact: Artifact) -> Iterator[str]:
        if count := len(artifact.facts["problem_ids"]):
            yield f"{count} training problems are also in a benchmark, and stay out of the plan."


def left_out(overlap: Outcome[OverlapStage] | None) -> list[str]:
    return list(overlap.facts["problem_ids"]) if overlap else []
