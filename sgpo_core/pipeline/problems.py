"""The stages that read problems, and find those that a benchmark also has."""

from functools import cached_property
from pathlib import Path
from typing import Any

import polars as pl

from sgpo_core.config.data import Source
from sgpo_core.errors import InputError
from sgpo_core.pipeline.run import Run
from sgpo_core.pipeline.stage import Outcome, Stage
from sgpo_core.problems import find_overlap, fingerprint, load_problems, take, with_prompts
from sgpo_core.rewards import verifier_identity
from sgpo_core.store.digests import digest, table_digest

PROBLEMS, DROPPED = "problems.parquet", "dropped.parquet"


class ProblemsStage(Stage):
    kind = "problems"

    def __init__(self, run: Run, name: str, source: Source, max_tokens: int, setting: str) -> None:
        super().__init__(run, name)
        self._source, self._max_tokens, self._setting = source, max_tokens, setting

    def settings(self) -> dict[str, Any]:
        settings = self.run.settings
        verifier = verifier_identity(settings.reward)
        return {
            "prompt": settings.prompt.model_dump(mode="json", exclude_none=True),
            "max_prompt_tokens": self.run.prompt_room(self._max_tokens, self._setting),
            # The verifier only checks the golds here, and a user's function accepts them all.
            "golds": "unchecked" if "source" in verifier else [verifier["verifier"], verifier["rules"]],
        }

    def inputs(self) -> dict[str, Any]:
        return {"data": fingerprint(self._source, self.run.settings.data.seed), "model": self.run.model.identity}

    def build(self, folder: Path) -> dict[str, Any]:
        run, room = self.run, self.manifest.settings["max_prompt_tokens"]
        read = load_problems(self._source, run.settings.data.seed, run.grader.accepts_golds)
        tokenizer = run.model.tokenizer
        try:
            found = with_prompts(read, tokenizer, run.settings.prompt, room)
        except InputError as error:
            limits = f"The context is {run.model.context} tokens, and {self._setting} = {self._max_tokens}."
            raise InputError(f"{self._source.path}: {error} {limits}") from None
        # What a sample depends on. It is how samples are found again, whatever file a problem came from.
        keys = [digest(row) for row in found.problems.select("problem_id", "prompt_ids").iter_rows()]
        problems = found.problems.with_columns(prompt_key=pl.Series(keys))
        problems.write_parquet(folder / PROBLEMS)
        found.dropped.write_parquet(folder / DROPPED)
        return {"source": self._source.path, **found.facts(), "texts": digest(sorted(all_texts(folder)))}


class Problems:
    """The seeded subset of a problems artifact that a run works on, sorted so that a file's order has no effect."""

    def __init__(self, outcome: Outcome, limit: int | None) -> None:
        self.outcome, self._limit = outcome, limit

    @cached_property
    def frame(self) -> pl.DataFrame:
        whole = pl.read_parquet(self.outcome.artifact.path / PROBLEMS, glob=False)
        return take(whole, self._limit, self.outcome.stage.run.settings.data.seed).sort("problem_id")

    @cached_property
    def by_id(self) -> dict[str, int]:
        return {problem_id: place for place, problem_id in enumerate(self.frame["problem_id"])}

    def row(self, problem_id: str) -> dict[str, Any]:
        return self.frame.row(self.by_id[problem_id], named=True)

    def golds_digest(self, rows: pl.DataFrame) -> str:
        """Of all that the verifier reads in these rows."""
        custom = "source" in verifier_identity(self.outcome.stage.run.settings.reward)
        return table_digest(rows, "answer", *(["columns"] if custom else []))


class OverlapStage(Stage):
    kind = "overlap"

    def __init__(self, run: Run, train: Problems, benchmarks: list[Outcome]) -> None:
        super().__init__(run, "problems-overlap", [train.outcome, *benchmarks])
        self._train, self._benchmarks = train, benchmarks

    def settings(self) -> dict[str, Any]:
        return {}

    def inputs(self) -> dict[str, Any]:
        return {
            "problems": table_digest(self._train.frame, "problem_id"),
            "benchmarks": sorted(benchmark.facts["texts"] for benchmark in self._benchmarks),
        }

    def build(self, folder: Path) -> dict[str, Any]:
        texts = [text for benchmark in self._benchmarks for text in all_texts(benchmark.artifact.path)]
        return {"problem_ids": sorted(find_overlap(self._train.frame, texts))}


def all_texts(folder: Path) -> set[str]:
    """A benchmark problem that we cannot score must still stay out of training."""
    files = (pl.read_parquet(folder / name, columns=["problem"], glob=False) for name in (PROBLEMS, DROPPED))
    return {text for file in files for text in file["problem"] if text}
