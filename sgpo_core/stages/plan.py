"""The stages that make the plan."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import polars as pl

from sgpo_core.config.plan import PlanSettings
from sgpo_core.curriculum.difficulty import REQUIRED, advice, histogram
from sgpo_core.curriculum.plan import Plan, given_plan, make_plan, weighted, with_profiled_start
from sgpo_core.errors import InputError
from sgpo_core.evaluation.scores import PARTIAL
from sgpo_core.stages.given_table import read_table, require_known
from sgpo_core.stages.grades import ProfileStage, read_difficulty
from sgpo_core.stages.stage import Made, Outcome, Stage
from sgpo_core.stages.subset import OverlapStage, Problems, left_out
from sgpo_core.stages.users_strategy import UsersStrategy
from sgpo_core.store.artifact import Artifact
from sgpo_core.store.digests import file_digest, table_digest

PLAN = "plan.parquet"


@dataclass(frozen=True, eq=False)
class Planning(Stage):
    kind = "plan"

    plan: PlanSettings
    seed: int
    function: UsersStrategy | None = field(default=None, kw_only=True)
    """The user's, which then makes the plan."""
    least_size: int = field(default=2, kw_only=True)
    """Of a group that the objective can learn from."""
    profile_samples: int | None = field(default=None, kw_only=True)
    """The group size of a first phase that trains on its profile, if there is one."""

    def settings(self) -> dict[str, Any]:
        if self.function:
            own = {"strategy": self.function.identity(), "least_size": self.least_size}
            return {"plan": self.plan.model_dump(include={"epochs", "threshold"}) | own}
        read = {"epochs", *(["profiled"] if self.profile_samples else [])}
        if self.plan.profiles:
            read |= {"alpha", "threshold", "redraw_unsolved", "curriculum", "adaptive_groups", "filter"}
        if not (self.plan.profiles and self.plan.adaptive_groups):
            read.add("group_size")
        profiled = {"profile": {"samples": self.profile_samples}} if self.profile_samples else {}
        return {"seed": self.seed, "plan": self.plan.model_dump(include=read), **profiled}

    def write(self, table: pl.DataFrame, folder: Path) -> dict[str, Any]:
        plan, threshold = self._made_from(table), self.plan.threshold
        if plan.rows.is_empty():
            raise InputError(f"There is nothing to learn from: {advice(table, threshold)}")
        plan.rows.write_parquet(folder / PLAN)
        if not (self.plan.profiles or self.function):
            return {"plan": plan.summary()}
        return {"histogram": histogram(table, threshold), "empty_buckets": plan.empty_buckets, "plan": plan.summary()}

    def weights(self) -> pl.DataFrame | None:
        """Each problem_id's source and weight, unless all weights are 1."""
        return None

    def answer_lengths(self) -> dict[str, float]:
        """The mean tokens of each problem's answers, where a profile tells."""
        return {}

    def notes(self, artifact: Artifact) -> Iterator[str]:
        for size in artifact.facts.get("empty_buckets", ()):
            yield f"The G = {size} bucket is empty, so that phase is skipped."
        if lacking := artifact.facts.get("not_in_table"):
            yield f"{lacking:,} training problems are not in plan.table, and stay out of the plan."

    def _made_from(self, table: pl.DataFrame) -> Plan:
        if self.function:
            if (rows := self.function.rows(table, self.least_size)).is_empty():
                raise InputError(f"plan.strategy: {self.function.function.name} returned no rows.")
            plan = given_plan(rows, table, self.plan.epochs)
        else:
            plan = make_plan(table, self.plan, self.seed)
        if (weights := self.weights()) is not None:
            plan = weighted(plan, weights, self.seed)
        return with_profiled_start(plan, self.plan.profiled, self.profile_samples) if self.profile_samples else plan


@dataclass(frozen=True, eq=False)
class PlanStage(Planning):
    problems: Problems
    profile: Outcome[ProfileStage] | None
    overlap: Outcome[OverlapStage] | None

    @property
    def after(self) -> Sequence[Outcome[Stage]]:
        return [*([self.profile] if self.profile else self.problems.parts), *filter(None, [self.overlap])]

    def inputs(self) -> dict[str, Any]:
        if self.profile:
            table = read_difficulty(self.profile)
            read = table.columns if self.function else [name for name in (*REQUIRED, PARTIAL) if name in table.columns]
            own = {"table": table_digest(table, *read)}
        else:
            own = {"problems": table_digest(self.problems.frame, "problem_id")}
            own |= {"file": _table_file(Path(self.plan.table).expanduser())} if self.plan.table else {}
        if (weights := self.weights()) is not None:
            own["weights"] = f"{self.seed}-{table_digest(weights, *weights.columns)}"
        return {**own, "left_out": left_out(self.overlap)}

    def weights(self) -> pl.DataFrame | None:
        weights = {name: getattr(stage.source, "weight", 1.0) for name, stage in self.problems.sources.items()}
        if set(weights.values()) == {1}:
            return None
        return self.problems.frame.select("problem_id", "source", weight=pl.col("source").replace_strict(weights))

    def answer_lengths(self) -> dict[str, float]:
        if not self.profile:
            return {}
        return dict(read_difficulty(self.profile).select("problem_id", pl.col("tokens") / pl.col("samples")).rows())

    def build(self, folder: Path) -> dict[str, Any]:
        table, facts = read_difficulty(self.profile) if self.profile else self.problems.frame, {}
        if self.plan.table:
            table = self._given_table(Path(self.plan.table).expanduser())
            facts = {"not_in_table": len(self.problems.frame) - len(table)}
        table = table.filter(~pl.col("problem_id").is_in(left_out(self.overlap)))
        if table.is_empty():
            raise InputError(
                "Every training problem is also in a benchmark. Use other problems, or set data.keep_overlap=true."
            )
        return self.write(table, folder) | facts | {"left_out": len(left_out(self.overlap))}

    def _given_table(self, path: Path) -> pl.DataFrame:
        """It may also cover the problems that data.limit leaves out."""
        require_known(table := read_table(path), path, self.problems.whole["problem_id"])
        if (table := table.join(self.problems.frame, on="problem_id", how="semi")).is_empty():
            raise InputError(f"{path} has none of the {len(self.problems.frame):,} problems that data.limit leaves.")
        return table


@dataclass(frozen=True, eq=False)
class TablePlanStage(Planning):
    """From a table that the user brings."""

    table: Path

    def inputs(self) -> dict[str, Any]:
        return {"file": _table_file(self.table)}

    def build(self, folder: Path) -> dict[str, Any]:
        return self.write(read_table(self.table), folder)


def _table_file(path: Path) -> str:
    if not path.is_file():
        raise InputError(f"The table {path} does not exist.")
    return file_digest(path)


def read_plan(plan: Made) -> pl.DataFrame:
    return pl.read_parquet(plan.artifact.path / PLAN, glob=False)
