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
from sgpo_core.stages.dag import Pipeline
from sgpo_core.stages.grades import read_difficulty, read_grades, read_score
from sgpo_core.stages.stage import Outcome, Stage


def summarise(pipeline: Pipeline) -> dict[str, Any]:
    result: dict[str, Any] = {"stages": [outcome.row() for outcome in pipeline.outcomes.values()]}
    if table := pipeline.visits or next(iter(pipeline.profiles), None):
        result["histogram"] = histogram(read_difficulty(table), pipeline.settings.plan.threshold)
    if pipeline.plans:
        result = {"histogram": pipeline.plans[0].facts.get("histogram", [])} | result | {"plan": _plan(pipeline)}
    if table and len(pipeline.problems().parts) > 1:
        result["sources"] = _sources(pipeline, read_difficulty(table))
    if pipeline.phases:
        result["model"] = pipeline.final().folder()
        result |= {"rewards": rewards} if (rewards := _rewards(pipeline.steps)) else {}
        result |= {"no_signal": pipeline.no_signal} if pipeline.no_signal else {}
    if pipeline.evaluations:
        scores = sorted(map(read_score, pipeline.evaluations), key=lambda score: score["step"] or 0)
        result["scores"] = [score for score in scores if score["policy"] != "step"]
        result["curve"] = [score for score in scores if score["policy"] == "step"]
        result["gains"] = {
            name: gain(*(read_grades(pipeline.evaluation(policy, name)) for policy in ("base", "final")))
            for name in pipeline.benchmarks
        }
    spent = pipeline.workspace.spent
    return result | ledger(
        ("profile", pipeline.profile_samples, spent["profile"]),
        ("train", [*pipeline.phases, *pipeline.supervised.values()], spent["train"]),
        ("evaluate", [evaluation.stage.samples for evaluation in pipeline.evaluations], spent["evaluate"]),
    )


def ledger(*parts: tuple[str, Collection[Outcome[Stage]], Cost]) -> dict[str, Any]:
    """From each part's name, its stages, and what this run computed of them. Evaluation is no cost of the method."""
    costs = [(name, total(outcome.cost for outcome in outcomes), new) for name, outcomes, new in parts]
    method = total(cost for name, cost, _ in costs if name != "evaluate")
    return {
        "flops": {"paper": method.paper, "executed": method.executed},
        "ledger": [{"part": name, **asdict(cost), "new": asdict(new)} for name, cost, new in costs if cost.rollouts],
    }


def _sources(pipeline: Pipeline, table: pl.DataFrame) -> list[dict[str, Any]]:
    """How each training source fared in the profile."""
    rows = table.join(pipeline.problems().frame.select("problem_id", "source"), on="problem_id")
    kind = bucket(pipeline.settings.plan.threshold)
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


def _plan(pipeline: Pipeline) -> dict[str, Any]:
    """With profiling between epochs, each epoch's phases come from its own plan."""
    plans = [plan.facts["plan"] for plan in pipeline.plans]
    phases = [
        phase
        for number, plan in enumerate(plans, 1)
        for phase in plan["phases"]
        if min(phase["epoch"], len(plans)) == number
    ]
    return {**plans[0], "phases": phases, "left_out": pipeline.plans[0].facts.get("left_out", 0)}
