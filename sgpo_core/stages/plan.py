"""The stage that makes the plan."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil
from pathlib import Path
from typing import Annotated, Any

import polars as pl

from sgpo_core.config.plan import PlanSettings
from sgpo_core.config.train import TrainSettings
from sgpo_core.curriculum.difficulty import advice, has_signal, histogram
from sgpo_core.curriculum.plan import Plan, given_plan, make_plan, weighted, with_pass_rates
from sgpo_core.errors import InputError
from sgpo_core.stages.given_table import GivenTable
from sgpo_core.stages.grades import read_difficulty
from sgpo_core.stages.keys import KeyedBy
from sgpo_core.stages.log import Log
from sgpo_core.stages.made import Made
from sgpo_core.stages.overlap import left_out, left_out_digest
from sgpo_core.stages.stage import Facts, Stage
from sgpo_core.stages.subset import Subset
from sgpo_core.stages.users_strategy import UsersStrategy
from sgpo_core.stages.workers import Workers
from sgpo_core.store.artifact import Artifact
from sgpo_core.store.digests import digest, table_digest

PLAN = "plan.parquet"


def _weights(problems: Subset) -> dict[str, float]:
    return {name: getattr(part.stage.data.source, "weight", 1.0) for name, part in problems.sources.items()}


def _content(profile: Made) -> str:
    table = read_difficulty(profile)
    return table_digest(table, *table.columns)


def _as_planned(problems: Subset) -> str:
    return digest([problems.rows_digest("problem_id"), list(_weights(problems).values())])


def _planning(plan: PlanSettings) -> dict[str, Any]:
    """Without the names of files, and what only training reads."""
    others = {"strategy", "table", "reprofile", "max_rounds", "cooling"}
    return plan.model_dump(exclude=others, exclude_defaults=True) | {"by_bucket": plan.method.plans_by_bucket}


@dataclass(frozen=True, eq=False, kw_only=True)
class PlanStage(Stage):
    kind, is_cheap = "plan", False

    plan: Annotated[PlanSettings, KeyedBy(_planning)]
    seed: int
    problems: Annotated[Subset | None, KeyedBy(_as_planned)] = None
    """Without them, a given table may be of any problems."""
    profile: Annotated[Made | None, KeyedBy(_content)] = None
    table: GivenTable | None = None
    overlap: Annotated[Made | None, KeyedBy(left_out_digest)] = None
    function: UsersStrategy | None = None
    """The user's, which then makes the plan."""
    least_size: int = 2
    """Of a group that such a function may ask for."""
    has_teacher: bool = False
    """A model that solves nothing can then still learn."""

    def build(self, folder: Path, workers: Workers, log: Log) -> Facts:
        table, threshold, overlapping = self._table(), self.plan.threshold, left_out(self.overlap)
        goes_on = self.plan.profiles and self.plan.method.keeps_table
        facts = {"left_out": len(overlapping)}
        if self.table and self.problems:
            facts["not_in_table"] = len(self.problems.frame) - len(table)
        # Training fills in what such a strategy's own profile leaves open.
        problems = self.problems.frame if goes_on and self.profile and self.problems else table
        problems, table = (own.filter(~pl.col("problem_id").is_in(overlapping)) for own in (problems, table))
        if problems.is_empty():
            raise InputError(
                "Every training problem is also in a benchmark. Use other problems, or set data.keep_overlap=true."
            )
        plan = self._made_from(problems)
        if plan.rows.is_empty() or (goes_on and len(table) and not (has_signal(table) or self.has_teacher)):
            among = f" in the {len(table):,} problems that were profiled" * (len(table) < len(problems))
            look = " `sgpo rollouts --stage profile` shows the answers." * bool(self.profile)
            raise InputError(f"There is nothing to learn from{among}: {advice(table, threshold)}{look}")
        plan = with_pass_rates(plan, table, threshold) if goes_on else plan
        plan.rows.write_parquet(folder / PLAN)
        buckets = {"empty_buckets": plan.empty_buckets}
        sorted_by = {"histogram": histogram(table, threshold), **buckets} if self.plan.profiles or self.function else {}
        return {"plan": plan.summary(), **facts, **sorted_by}

    def notes(self, artifact: Artifact, name: str) -> Iterator[str]:
        for size in artifact.facts.get("empty_buckets", ()):
            yield f"The G = {size} bucket is empty, so that phase is skipped."
        if lacking := artifact.facts.get("not_in_table"):
            yield f"{lacking:,} training problems are not in plan.table, and stay out of the plan."

    def _table(self) -> pl.DataFrame:
        if self.profile:
            return read_difficulty(self.profile)
        if self.table:
            return self.table.read(self.problems)
        assert self.problems, "a plan is made of a table or of problems"
        return self.problems.frame

    def _made_from(self, table: pl.DataFrame) -> Plan:
        if self.function:
            if (rows := self.function.rows(table, self.least_size)).is_empty():
                raise InputError(f"plan.strategy: {self.function.function.name} returned no rows.")
            plan = given_plan(rows, table, self.plan.epochs)
        else:
            plan = make_plan(table, self.plan, self.seed)
        if self.problems and set((weights := _weights(self.problems)).values()) != {1}:
            weight = pl.col("source").replace_strict(weights)
            plan = weighted(plan, self.problems.frame.select("problem_id", "source", weight=weight), self.seed)
        return plan


@dataclass(frozen=True, eq=False)
class Rows:
    """One phase of a plan."""

    plan: Made
    name: str
    planned: pl.DataFrame | None
    """problem_id, group_size and any pass_rate, in order. A dry run has none while there is no plan."""

    @property
    def frame(self) -> pl.DataFrame:
        return self.plan.table(PLAN) if self.planned is None else self.planned

    def problem_ids(self) -> pl.Series:
        return self.frame["problem_id"]

    def identity(self) -> str:
        return table_digest(self.frame, *self.frame.columns)


def planned_steps(plan: Made, train: TrainSettings) -> int:
    """The most that the run takes. A strategy that resamples or skips takes fewer."""
    phases = plan.facts["plan"]["phases"]
    steps = sum(ceil((phase["learnable"] + phase["unsolved"]) / train.batch_prompts) for phase in phases)
    return min(steps, train.max_steps or steps)


def phases_of(plan: Made, epoch: int) -> list[Rows]:
    if plan.found is None:
        return [Rows(plan, "train", None)]
    parts = plan.table(PLAN).filter(epoch=epoch).partition_by("phase")
    names = [f"g{rows['group_size'][0]}" if rows["group_size"].n_unique() == 1 else "mixed" for rows in parts]
    phases = []
    for name, rows in zip(names, parts, strict=True):
        part = f"-part{rows['phase'][0]}" if names.count(name) > 1 else ""
        phases.append(Rows(plan, f"train-epoch{epoch}-{name}{part}", rows.drop("epoch", "phase", "unsolved")))
    return phases
