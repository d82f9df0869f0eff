"""The stages that read problems."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import polars as pl

from sgpo_core.config.data import ProblemSource
from sgpo_core.episodes.spec import EnvironmentSpec
from sgpo_core.errors import InputError
from sgpo_core.problems import Needs, fingerprint, load_problems, with_prompts
from sgpo_core.rewards.verifier import Verifier
from sgpo_core.stages.model_source import ModelSource
from sgpo_core.stages.stage import Outcome, Stage
from sgpo_core.store.artifact import Artifact
from sgpo_core.store.digests import digest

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

    source: ProblemSource
    seed: int
    needs: Needs
    model: ModelSource
    verifier: Verifier
    max_prompt_tokens: int
    answer_limit: str
    """The setting that left the prompt this room, for messages."""
    environment: EnvironmentSpec

    def settings(self) -> dict[str, Any]:
        verifier, unchecked = self.verifier, "unchecked" if self.needs.gold else "optional"
        return {
            "prompt": self.needs.prompt.identity(),
            "max_prompt_tokens": self.max_prompt_tokens,
            # The verifier only checks the golds here, and a user's function accepts them all.
            "golds": [verifier.settings.verifier, verifier.rules] if verifier.has_rules else unchecked,
            **({"whole_rows": True} if self.needs.whole_rows else {}),
            **({"tests": [self.needs.tests, self.needs.reference]} if self.needs.tests else {}),
            **({"tools": tools} if (tools := self.environment.prompt_identity()) else {}),
        }

    def inputs(self) -> dict[str, Any]:
        return super().inputs() | {"data": fingerprint(self.source, self.seed), "model": self.model.identity}

    def build(self, folder: Path) -> dict[str, Any]:
        grader = self.workspace.grader(self.verifier)
        read = load_problems(self.source, self.seed, grader.accepts_golds, grader.equal_golds, self.needs)
        tokenizer, tools = self.model.tokenizer, self.environment.schemas
        try:
            found = with_prompts(read, tokenizer, self.needs.prompt, self.max_prompt_tokens, tools)
        except InputError as error:
            limits = f"The context is {self.model.context} tokens, and {self.answer_limit}."
            raise InputError(f"{self.source.path}: {error} {limits}") from None
        self.model.require_embeddings(found.problems.select(pl.col("prompt_ids").list.max().max()).item() or 0)
        # What a sample depends on. It is how samples are found again, whatever file a problem came from.
        keys = [digest(row) for row in found.problems.select("problem_id", "prompt_ids").iter_rows()]
        found.problems.with_columns(prompt_key=pl.Series(keys)).write_parquet(folder / PROBLEMS)
        found.dropped.write_parquet(folder / DROPPED)
        texts = digest(sorted(all_texts(folder)))
        return {"source": self.source.path, **found.facts(), "texts": texts, "reader": READER_VERSION}


def all_texts(folder: Path) -> set[str]:
    """A benchmark problem that we cannot score must still stay out of training."""
    files = (pl.read_parquet(folder / name, columns=["problem"], glob=False) for name in (PROBLEMS, DROPPED))
    return {text for file in files for text in file["problem"] if text}
