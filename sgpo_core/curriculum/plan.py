"""Decides what to train on, with how many rollouts, and in what order."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl
import polars.selectors as cs

from sgpo_core.config.plan import PlanSettings
from sgpo_core.evaluation.scores import PARTIAL

GROUP_SIZES = (2, 4, 8)

_UNSOLVED_DRAW, _ORDER, _VISITS = 0, 1, 2


@dataclass(frozen=True)
class Plan:
    rows: pl.DataFrame
    """In training order: epoch, phase (from 1 within its epoch), problem_id, group_size, unsolved."""
    trivial: int = 0
    unsolved: int = 0
    empty_buckets: tuple[int, ...] = ()
    profiled: int | None = None
    """The problems that `trivial` and `unsolved` are among, if training goes on to sort them all anew."""

    def summary(self) -> dict[str, Any]:
        size = pl.col("group_size")
        phases = self.rows.group_by("epoch", "phase", maintain_order=True).agg(
            group_size=pl.when(size.min() == size.max()).then(size.first()),
            learnable=(~pl.col("unsolved")).sum(),
            unsolved=pl.col("unsolved").sum(),
            rollouts=size.sum(),
        )
        counts = {"trivial": self.trivial, "unsolved": self.unsolved}
        return counts | {"phases": phases.to_dicts()} | ({"profiled": self.profiled} if self.profiled else {})


def credit() -> pl.Expr:
    """A problem's successes, and any partial credit of its other samples."""
    return pl.sum_horizontal("successes", cs.by_name(PARTIAL, require_all=False))


def bucket(threshold: float) -> pl.Expr:
    """ "trivial", "unsolved", or the group size. The boundaries are on the pass rate, so they hold for any N."""
    successes, samples = credit(), pl.col("samples")
    return (
        pl.when(successes == 0)
        .then(pl.lit("unsolved"))
        # polars divides by multiplying with the reciprocal, which can put a rate that equals the threshold above it.
        .when(successes > samples * threshold + 1e-9)
        .then(pl.lit("trivial"))
        .when(4 * successes > samples)
        .then(pl.lit("2"))
        .when(8 * successes > samples)
        .then(pl.lit("4"))
        .otherwise(pl.lit("8"))
    )


def make_plan(table: pl.DataFrame, settings: PlanSettings, seed: int) -> Plan:
    if settings.method.plans_by_bucket:
        return sgpo_plan(table, settings, seed)
    return uniform_plan(table["problem_id"], settings, seed)


def with_pass_rates(plan: Plan, table: pl.DataFrame, threshold: float) -> Plan:
    """For a strategy that goes on from them. The table may have only some of the plan's problems."""
    known = table.select("problem_id", pass_rate=credit() / pl.col("samples"), bucket=bucket(threshold))
    rows = plan.rows.join(known.drop("bucket"), on="problem_id", how="left", maintain_order="left")
    trivial, unsolved = (known.filter(bucket=name).height for name in ("trivial", "unsolved"))
    return Plan(rows.with_columns(unsolved=pl.col("pass_rate").eq_missing(0)), trivial, unsolved, profiled=len(known))


def weighted(plan: Plan, sources: pl.DataFrame, seed: int) -> Plan:
    """`sources` has each problem_id's source and weight, which is how often a phase visits it on average."""
    weight, size = pl.col("weight"), pl.len().over("source")
    visits = weight.floor() + (pl.int_range(pl.len()).over("source") < (weight % 1 * size - 1e-9).ceil())

    def phase(rows: pl.DataFrame) -> pl.DataFrame:
        rows = rows.join(sources, on="problem_id", maintain_order="left").with_row_index()
        rows = shuffled(rows, seed, _VISITS, rows["epoch"][0], rows["phase"][0])
        rows = rows.with_columns(visits=visits.cast(pl.Int64), place=pl.col("index") / pl.len()).filter(
            pl.col("visits") > 0
        )
        rows = rows.with_columns(visit=pl.int_ranges("visits")).explode("visit")
        # A problem's visits lie evenly apart.
        return rows.sort((pl.col("place") + pl.col("visit") / pl.col("visits")) % 1, "index")

    epochs = [[phase(rows) for rows in epoch.partition_by("phase")] for epoch in plan.rows.partition_by("epoch")]
    return replace(plan, rows=_numbered(epochs)) if epochs else plan


def given_plan(rows: pl.DataFrame, table: pl.DataFrame, epochs: int) -> Plan:
    """From rows of problem_id, group_size and phase, whose order holds within a phase."""
    unsolved = table.filter(credit() == 0)["problem_id"]
    rows = rows.with_columns(unsolved=pl.col("problem_id").is_in(unsolved.implode())).sort("phase", maintain_order=True)
    return Plan(_numbered([rows.partition_by("phase")] * epochs), unsolved=len(unsolved))


def sgpo_plan(table: pl.DataFrame, settings: PlanSettings, seed: int) -> Plan:
    """From a table of problem_id, successes and samples. The order of its rows does not matter."""
    problems = table.select("problem_id", bucket=bucket(settings.threshold)).sort("problem_id")
    problems = problems.with_columns(unsolved=pl.col("bucket") == "unsolved")
    trivial, unsolved = (problems.filter(pl.col("bucket") == name) for name in ("trivial", "unsolved"))
    phases, empty = [], []
    for size in GROUP_SIZES:
        members = problems.filter(pl.col("bucket") == str(size))
        if not settings.filter:
            members = pl.concat([members, {2: trivial, 8: unsolved}.get(size, members.clear())])
        if members.is_empty():
            empty.append(size)
            continue
        if settings.filter:
            # The head of one fixed order, so that a larger alpha only adds problems.
            drawn = shuffled(unsolved, seed, _UNSOLVED_DRAW, size if settings.redraw_unsolved else 0)
            members = pl.concat([members, drawn.head(round(settings.alpha * len(unsolved)))])
        members = members.with_columns(group_size=size if settings.adaptive_groups else settings.group_size)
        phases.append(shuffled(members, seed, _ORDER, size))
    if phases and not settings.curriculum:
        phases = [shuffled(pl.concat(phases), seed, _ORDER, 0)]
    nothing = problems.clear().with_columns(group_size=0)
    return Plan(_numbered([phases or [nothing]] * settings.epochs), len(trivial), len(unsolved), tuple(empty))


def uniform_plan(problem_ids: pl.Series, settings: PlanSettings, seed: int) -> Plan:
    """Every problem at one group size, shuffled anew for each epoch."""
    problems = pl.DataFrame({"problem_id": problem_ids.sort()})
    problems = problems.with_columns(group_size=settings.group_size, unsolved=False)
    return Plan(_numbered([[shuffled(problems, seed, _ORDER, epoch)] for epoch in range(settings.epochs)]))


def shuffled(frame: pl.DataFrame, *seed: int) -> pl.DataFrame:
    # numpy keeps a bit generator's raw stream the same in every release, but not its shuffles.
    return frame[np.argsort(np.random.PCG64(list(seed)).random_raw(len(frame)))]


def _numbered(epochs: list[list[pl.DataFrame]]) -> pl.DataFrame:
    return pl.concat(
        rows.with_columns(epoch=epoch, phase=phase).select("epoch", "phase", "problem_id", "group_size", "unsolved")
        for epoch, phases in enumerate(epochs, 1)
        for phase, rows in enumerate(phases, 1)
    )
