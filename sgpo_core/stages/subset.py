"""The problems that a stage works on."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import polars as pl

from sgpo_core.episodes.spec import EnvironmentSpec
from sgpo_core.problems import messages_for, prefill_for, take
from sgpo_core.rewards.grade import Origin
from sgpo_core.rl.trajectory import Problem
from sgpo_core.stages.keys import Unkeyed
from sgpo_core.stages.made import Made
from sgpo_core.stages.model_source import ModelSource
from sgpo_core.stages.problems import PROBLEMS, ProblemsStage
from sgpo_core.store.digests import digest, table_digest


def all_problems(sources: Iterable[Made]) -> pl.DataFrame:
    """With each problem's `source`. One that an earlier source has too is a problem of its own."""
    files = [part.table(PROBLEMS).with_columns(source=pl.lit(part.role.source)) for part in sources]
    whole = pl.concat(files, how="diagonal")
    if len(files) > 1 and len(again := (~whole["problem_id"].is_first_distinct()).arg_true()):
        for column in ("problem_id", "prompt_key"):
            own = [digest(row)[: len(row[0])] for row in whole[again].select(column, "source").rows()]
            whole = whole.with_columns(whole[column].scatter(again, own))
    return whole


@dataclass(frozen=True, eq=False)
class Part:
    """One source's problems, with the stage that knows how they are asked and verified."""

    made: Made
    stage: Unkeyed[ProblemsStage]


@dataclass(frozen=True, eq=False)
class Subset:
    """The seeded subset of each source's problems, sorted so that a file's order has no effect."""

    parts: tuple[Part, ...]
    limit: int | None
    controllers: tuple[str, ...] = ()
    without: frozenset[str] = frozenset()
    """These ids are left out before the limit applies."""
    _chosen: Callable[[], pl.DataFrame] | None = None

    def among(self, ids: Callable[[], pl.Series]) -> "Subset":
        """They are asked for late, since a dry run may not know them."""
        return replace(self, _chosen=lambda: self.frame.filter(pl.col("problem_id").is_in(ids().implode())))

    @cached_property
    def sources(self) -> dict[str, Part]:
        return {str(part.made.role.source): part for part in self.parts}

    @property
    def model(self) -> ModelSource:
        return self.parts[0].stage.model

    @property
    def environment(self) -> EnvironmentSpec:
        return self.parts[0].stage.tools

    @property
    def whole(self) -> pl.DataFrame:
        return all_problems(part.made for part in self.parts)

    @cached_property
    def frame(self) -> pl.DataFrame:
        if self._chosen:
            return self._chosen()
        seed, allowed = self.parts[0].stage.data.seed, self.whole.filter(~pl.col("problem_id").is_in(self.without))
        return pl.concat(take(rows, self.limit, seed) for rows in allowed.partition_by("source")).sort("problem_id")

    @property
    def reads_rows(self) -> bool:
        """Whether a verifier may ask for anything of a row or an answer."""
        return not all(part.stage.needs.gold for part in self.parts)

    @cached_property
    def episodes(self) -> dict[str, Any]:
        """All that decides how they are played. It is empty for one question with one answer."""
        own = self.environment.identity(self.controllers)
        # It also bounds the prompts that an episode makes.
        return own and own | {"max_prompt_tokens": self.parts[0].stage.max_prompt_tokens}

    def as_asked(self) -> str:
        """A digest of what sampling reads."""
        return digest([self.episodes, table_digest(self.frame, "prompt_key")])

    def as_graded(self) -> dict[str, Any]:
        """What sampling and the verifiers read."""
        verifiers = [part.stage.verifier for part in self.parts]
        columns = ["columns"] * any(own.function for own in verifiers) + ["record"] * self.reads_rows
        columns += ["source"] * any(own.reads("data_source") for own in verifiers)
        identities = [own.identity() for own in verifiers]
        content = digest([self.as_asked(), self.rows_digest("answer", *columns)])
        return {"content": content, "verifier": identities if identities[1:] else identities[0]}

    def rows_digest(self, *columns: str) -> str:
        """A source counts by its place, so that its file may be renamed."""
        places = pl.col("source").replace_strict({name: place for place, name in enumerate(self.sources)})
        return table_digest(self.frame.with_columns(place=places), "place", *columns)

    def row(self, problem_id: str) -> dict[str, Any]:
        return self.frame.row(self._places[problem_id], named=True)

    def part_of(self, problem_id: str) -> Part:
        return self.sources[self.frame["source"][self._places[problem_id]]]

    def problem(self, problem_id: str) -> Problem:
        row = self.row(problem_id)
        part, record = self.sources[row["source"]], row.get("record")
        prompt, place = part.stage.needs.prompt, f"{row['file'] or part.stage.data.source.path}, row {row['row']}"
        messages = messages_for(row["problem"], row["history"], prompt) if record or self.episodes else ()
        whole = (record, self._names, messages, row["prompt_ids"]) if messages else ()
        origin = Origin(part.made.role.name, row["source"], place, prefill_for(row["history"], prompt), *whole)
        origin = replace(origin, opens_thinking=row["prompt"].rstrip().endswith("<think>"))
        return Problem(problem_id, row["prompt_ids"], row["problem"], row["answer"], row["columns"], origin=origin)

    @cached_property
    def _places(self) -> dict[str, int]:
        return {problem_id: place for place, problem_id in enumerate(self.frame["problem_id"])}

    @cached_property
    def _names(self) -> list[str]:
        return list(dict.fromkeys(name for part in self.parts for name in part.made.facts.get("names", ())))
