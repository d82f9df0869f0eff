"""What a command returns: the `--json` object."""

from collections.abc import Collection
from dataclasses import asdict
from math import ceil
from typing import Any

import polars as pl

from sgpo_core.cost.ledger import Cost, total
from sgpo_core.curriculum.difficulty import histogram
from sgpo_core.curriculum.plan import bucket
from sgpo_core.evaluation.gain import gain
from sgpo_core.evaluation.moves import moves
from sgpo_core.results.collapse import why_collapsed
from sgpo_core.results.results import Results
from sgpo_core.stages.grades import GRADES, read_difficulty
from sgpo_core.stages.made import Made
from sgpo_core.stages.visits import FIRST_GRADES


def summary_of(run: Results) -> dict[str, Any]:
    result: dict[str, Any] = {"stages": [stage.row() for stage in run.stages]}
    threshold = run.settings.plan.threshold
    if run.table:
        result["histogram"] = histogram(read_difficulty(run.table), threshold)
    if run.plans:
        result = {"histogram": run.plans[0].facts.get("histogram", [])} | result | {"plan": _plan(run)}
    if run.table and len(run.sources) > 1:
        result["sources"] = _sources(run, read_difficulty(run.table))
    if run.phases:
        result["steps"] = run.steps.fill_nan(None).to_dicts()
        result |= {"rewards": rewards} if (rewards := _rewards(run.steps)) else {}
        warnings = {"no_signal": run.no_signal, "collapse": why_collapsed(run)}
        result |= {name: why for name, why in warnings.items() if why}
    if run.visits and len(first := run.visits.table(FIRST_GRADES)):
        result["training_moves"] = moves(first, run.visits.table(GRADES), threshold)
    if run.evaluations:
        scores = sorted((own.score for own in run.evaluations), key=lambda score: score["step"] or 0)
        grades = {name: [own.grades for own in pair] for name, pair in run.before_and_after.items()}
        result["scores"] = [score for score in scores if score["policy"] != "step"]
        result["curve"] = [score for score in scores if score["policy"] == "step"]
        result["gains"] = {name: gain(*pair) for name, pair in grades.items()}
        result["moves"] = {name: moves(base, final, threshold) for name, (base, final) in grades.items()}
    trained = [*run.phases, *run.supervised.values()]
    parts = {"profile": run.profile_samples, "train": trained, "evaluate": run.of("evaluate", "samples")}
    return result | ledger(*((name, stages, run.spent.get(name, Cost())) for name, stages in parts.items()))


def ledger(*parts: tuple[str, Collection[Made], Cost]) -> dict[str, Any]:
    """From each part's name, its stages, and what this run computed of them. Evaluation is no cost of the method."""
    costs = [(name, total(stage.cost for stage in stages), new) for name, stages, new in parts]
    method = total(cost for name, cost, _ in costs if name != "evaluate")
    return {
        "flops": {"paper": method.paper, "executed": method.executed},
        "ledger": [{"part": name, **asdict(cost), "new": asdict(new)} for name, cost, new in costs if cost.rollouts],
    }


def _sources(run: Results, table: pl.DataFrame) -> list[dict[str, Any]]:
    """How each training source fared in the profile."""
    rows = table.join(run.problems.select("problem_id", "source"), on="problem_id")
    kind = bucket(run.settings.plan.threshold)
    counts = {name: (kind == name).sum() for name in ("trivial", "unsolved")}
    return (
        rows.group_by("source")
        .agg(problems=pl.len(), pass_rate=pl.mean("pass_rate"), **counts)
        .sort("source")
        .to_dicts()
    )


def _rewards(steps: pl.DataFrame) -> list[dict[str, Any]]:
    """Each added function's mean score and each source's accuracy, over the first and the last fifth of its steps."""
    columns = [steps[name].drop_nulls() for name in steps.columns if name.startswith(("reward/", "accuracy/"))]
    return [
        {"name": own.name, "first": own.head(fifth := ceil(len(own) / 5)).mean(), "last": own.tail(fifth).mean()}
        for own in columns
    ]


def _plan(run: Results) -> dict[str, Any]:
    """With profiling between epochs, each epoch's phases come from its own plan."""
    plans = [plan.facts["plan"] for plan in run.plans]
    phases = [
        phase
        for number, plan in enumerate(plans, 1)
        for phase in plan["phases"]
        if min(phase["epoch"], len(plans)) == number
    ]
    return {**plans[0], "phases": phases, "left_out": run.plans[0].facts.get("left_out", 0)}
