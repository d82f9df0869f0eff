"""What a command returns: the `--json` object."""

from collections.abc import Collection
from dataclasses import asdict
from typing import Any

from sgpo_core.cost.ledger import Cost, total
from sgpo_core.curriculum.difficulty import histogram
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
    if pipeline.phases:
        result["model"] = pipeline.final().folder()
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
