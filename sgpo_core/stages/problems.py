"""The stages that read problems, and find those that a benchmark also has."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import polars as pl

from sgpo_core.config.data import PromptSettings, Source
from sgpo_core.errors import InputError
from sgpo_core.problems import find_overlap, fingerprint, load_problems, take, with_prompts
from sgpo_core.rewards.verifier import Verifier
from sgpo_core.rl.trajectory import Problem
from sgpo_core.stages.model_source import ModelSource
from sgpo_core.stages.stage import Outcome, Stage
from sgpo_core.store.artifact import Artifact
from sgpo_core.store.digests import digest, table_digest

PROBLEMS, DROPPED = "problems.parquet", "dropped.parquet"
# Raise it when the same file must give other problems. Samples are found by their prompt, so unchanged ones are kept.
READER_VERSION = 2


@dataclass(frozen=True, eq=False)
class ReadingStage(Stage):
    """What an earlier reader stored is read again, once. It keeps its key unless today's reader finds more to it."""

    reads_again: bool = field(default=False, kw_only=True)

    def inputs(self) -> dict[str, Any]:
        return {"reader": READER_VERSION} if self.reads_again else {}

    def make(self) -> Outcome[Self]:
        stored = super().make()
        if stored.facts.get("reader", 1) == READER_VERSION:
            return stored
        again = replace(self, reads_again=True).make()
        files = ([each.artifact.path / name for each in (stored, again)] for name in again.artifact.manifest.files)
        same = all(pl.read_parquet(old, glob=False).equals(pl.read_parquet(new, glob=False)) for old, new in files)
        return stored if same and stored.facts.get("warnings") == again.facts.get("warnings") else again

    def notes(self, artifact: Artifact) -> Iterator[str]:
        facts = artifact.facts
        if facts["problems"] < facts["read"]:
            reasons = {"duplicates": facts["duplicates"], "filtered out": facts["filtered"]} | facts["dropped"]
            counts = ", ".join(f"{reason}: {count}" for reason, count in reasons.items() if count)
            where = f" See {artifact.path / DROPPED}" if facts["dropped"] else ""
            yield f"{self.name}: kept {facts['problems']} of {facts['read']} rows ({counts}).{where}"
        yield from (f"{self.name}: {note}" for note in (*facts.get("warnings", ()), *facts["notes"]))


@dataclass(frozen=True, eq=False)
class ProblemsStage(ReadingStage):
    kind = "problems"

    source: Source
    seed: int
    prompt: PromptSettings
    model: ModelSource
    verifier: Verifier
    max_prompt_tokens: int
    answer_limit: str
    """The setting that left the prompt this room, for messages."""

    def settings(self) -> dict[str, Any]:
        verifier = self.verifier
        return {
            "prompt": self.prompt.model_dump(mode="json", exclude_none=True),
            "max_prompt_tokens": self.max_prompt_tokens,
            # The verifier only checks the golds here, and a user's function accepts them all.
            "golds": "unchecked" if verifier.function else [verifier.settings.verifier, verifier.rules],
        }

    def inputs(self) -> dict[str, Any]:
        return super().inputs() | {"data": fingerprint(self.source, self.seed), "model": self.model.identity}

    def build(self, folder: Path) -> dict[str, Any]:
        grader = self.workspace.grader(self.verifier)
        read = load_problems(self.source, self.seed, grader.accepts_golds, grader.equal_golds)
        tokenizer = self.model.tokenizer
        try:
            found = with_prompts(read, tokenizer, self.prompt, self.max_prompt_tokens)
        except InputError as error:
            limits = f"The context is {self.model.context} tokens, and {self.answer_limit}."
            raise InputError(f"{self.source.path}: {error} {limits}") from None
        # What a sample depends on. It is how samples are found again, whatever file a problem came from.
        keys = [digest(row) for row in found.problems.select("problem_id", "prompt_ids").iter_rows()]
        found.problems.with_columns(prompt_key=pl.Series(keys)).write_parquet(folder / PROBLEMS)
        found.dropped.write_parquet(folder / DROPPED)
        texts = digest(sorted(all_texts(folder)))
        return {"source": self.source.path, **found.facts(), "texts": texts, "reader": READER_VERSION}


@dataclass(frozen=True, eq=False)
class Problems:
    """The seeded subset of a problems artifact that a run works on, sorted so that a file's order has no effect."""

    outcome: Outcome[ProblemsStage]
    limit: int | None
    only: Callable[[], pl.Series] | None = None
    """The ids of a part of that subset. A dry run may not know them."""

    @property
    def whole(self) -> pl.DataFrame:
        return pl.read_parquet(self.outcome.artifact.path / PROBLEMS, glob=False)

    @cached_property
    def frame(self) -> pl.DataFrame:
        frame = take(self.whole, self.limit, self.outcome.stage.seed).sort("problem_id")
        return frame.filter(pl.col("problem_id").is_in(self.only().implode())) if self.only else frame

    @cached_property
    def _places(self) -> dict[str, int]:
        return {problem_id: place for place, problem_id in enumerate(self.frame["problem_id"])}

    def row(self, problem_id: str) -> dict[str, Any]:
        return self.frame.row(self._places[problem_id], named=True)

    def problem(self, problem_id: str) -> Problem:
        row = self.row(problem_id)
        return Problem(problem_id, row["prompt_ids"], row["problem"], row["answer"], row["columns"])


@dataclass(frozen=True, eq=False)
class OverlapStage(Stage):
    kind = "overlap"

    train: Problems
    benchmarks: Sequence[Outcome[ProblemsStage]]

    @property
    def after(self) -> Sequence[Outcome[Stage]]:
        return [self.train.outcome, *self.benchmarks]

    def settings(self) -> dict[str, Any]:
        return {}

    def inputs(self) -> dict[str, Any]:
        return {
            "problems": table_digest(self.train.frame, "problem_id"),
            "benchmarks": sorted(benchmark.facts["texts"] for benchmark in self.benchmarks),
        }

    def build(self, folder: Path) -> dict[str, Any]:
        texts = [text for benchmark in self.benchmarks for text in all_texts(benchmark.artifact.path)]
        return {"problem_ids": sorted(find_overlap(self.train.frame, texts))}

    def notes(self, artifact: Artifact) -> Iterator[str]:
        if count := len(artifact.facts["problem_ids"]):
            yield f"{count} training problems are also in a benchmark, and stay out of the plan."


def left_out(overlap: Outcome[OverlapStage] | None) -> list[str]:
    return list(overlap.facts["problem_ids"]) if overlap else []


def golds_digest(rows: pl.DataFrame, verifier: Verifier) -> str:
    """Of all that the verifier reads in these rows, beside the prompt."""
    return table_digest(rows, "answer", *(["columns"] if verifier.function else []))


def all_texts(folder: Path) -> set[str]:
    """A benchmark problem that we cannot score must still stay out of training."""
    files = (pl.read_parquet(folder / name, columns=["problem"], glob=False) for name in (PROBLEMS, DROPPED))
    return {text for file in files for text in file["problem"] if text}
