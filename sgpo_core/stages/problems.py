"""The stage that reads a source's problems, and renders their prompts."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import polars as pl

from sgpo_core.config.data import Source
from sgpo_core.episodes.spec import EnvironmentSpec
from sgpo_core.errors import InputError
from sgpo_core.problems import Needs, fingerprint, load_problems, with_prompts
from sgpo_core.rewards.verifier import Verifier
from sgpo_core.stages.keys import KeyedBy, Unkeyed
from sgpo_core.stages.log import Log
from sgpo_core.stages.model_source import ModelSource
from sgpo_core.stages.stage import Facts, Stage
from sgpo_core.stages.workers import Workers
from sgpo_core.store.artifact import Artifact
from sgpo_core.store.digests import digest

PROBLEMS, DROPPED = "problems.parquet", "dropped.parquet"


@dataclass(frozen=True)
class Data:
    """A user's rows. They count by their content and by how they are read, and never by their name."""

    source: Source
    seed: int = 0

    def identity(self) -> str:
        return digest(fingerprint(self.source, self.seed))


@dataclass(frozen=True, eq=False)
class ProblemsStage(Stage):
    kind = "problems"

    data: Data
    needs: Needs
    model: ModelSource
    max_prompt_tokens: int
    verifier: Annotated[Verifier, KeyedBy(lambda verifier: verifier if verifier.has_rules else None)]
    """It only checks the golds here, and a user's function accepts them all."""
    tools: Annotated[EnvironmentSpec, KeyedBy(EnvironmentSpec.prompt_identity)]
    answer_limit: Unkeyed[str]
    """The setting that left the prompt this room, for messages."""

    def build(self, folder: Path, workers: Workers, log: Log) -> Facts:
        source, grader = self.data.source, workers.grader(self.verifier)
        read = load_problems(source, self.data.seed, grader.accepts_golds, grader.equal_golds, self.needs)
        try:
            found = with_prompts(
                read, self.model.tokenizer, self.needs.prompt, self.max_prompt_tokens, self.tools.schemas
            )
        except InputError as error:
            limits = f"The context is {self.model.context} tokens, and {self.answer_limit}."
            raise InputError(f"{source.path}: {error} {limits}") from None
        self.model.require_embeddings(found.problems.select(pl.col("prompt_ids").list.max().max()).item() or 0)
        # What a sample depends on. It is how samples are found again, whatever file a problem came from.
        keys = [
            digest(row)
            for row in found.problems.select(
                "problem_id", "prompt_ids", *["record"] * self.tools.reads_rows
            ).iter_rows()
        ]
        found.problems.with_columns(prompt_key=pl.Series(keys)).write_parquet(folder / PROBLEMS)
        found.dropped.write_parquet(folder / DROPPED)
        return {**found.facts(), "texts": digest(sorted(all_texts(folder)))}

    def notes(self, artifact: Artifact, name: str) -> Iterator[str]:
        return reading_notes(artifact, name)


def reading_notes(artifact: Artifact, name: str) -> Iterator[str]:
    facts = artifact.facts
    if facts["problems"] < facts["read"]:
        reasons = {"duplicates": facts["duplicates"], "filtered out": facts["filtered"]} | facts["dropped"]
        counts = ", ".join(f"{reason}: {count}" for reason, count in reasons.items() if count)
        where = f" See {artifact.path / DROPPED}" if facts["dropped"] else ""
        yield f"{name}: kept {facts['problems']} of {facts['read']} rows ({counts}).{where}"
    yield from (f"{name}: {note}" for note in (*facts.get("warnings", ()), *facts["notes"]))


def all_texts(folder: Path) -> set[str]:
    """A benchmark problem that we cannot score must still stay out of training."""
    files = (pl.read_parquet(folder / name, columns=["problem"], glob=False) for name in (PROBLEMS, DROPPED))
    return {text for file in files for text in file["problem"] if text}
