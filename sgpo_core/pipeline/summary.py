"""What a command returns: the `--json` object."""

from dataclasses import asdict
from typing import Any

from sgpo_core.cost.ledger import Cost, total
from sgpo_core.curriculum.difficulty import histogram
from sgpo_core.pipeline.dag import Evaluation, Pipeline
from sgpo_core.pipeline.grades import read_difficulty
from sgpo_core.pipeline.stage import cost_of


def summarise(pipeline: Pipeline) -> dict[str, Any]:
    run = pipeline.run
    result: dict[str, Any] = {"stages": [outcome.row() for outcome in run.outcomes.values()]}
    if pipeline.profiles:
        result["histogram"] = histogram(read_difficulty(pipeline.profiles[0]), run.settings.plan.threshold)
    if pipeline.plans:
        result = {"histogram": pipeline.plans[0].facts.get("histogram", [])} | result | {"plan": _plan(pipeline)}
    if pipeline.phases:
        result["model"] = pipeline.final().folder()
    if pipeline.evaluations:
        by_step = sorted(pipeline.evaluations, key=lambda evaluation: evaluation.step or 0)
        result["scores"] = [score_row(evaluation) for evaluation in by_step if evaluation.policy != "step"]
        result["curve"] = [score_row(evaluation) for evaluation in by_step if evaluation.policy == "step"]
    costs = {
        "profile": total(cost_of(profile.stage.after[0]) for profile in pipeline.profiles),
        "train": total(map(cost_of, [*pipeline.phases, *pipeline.supervised.values()])),
        "evaluate": total(cost_of(evaluation.outcome.stage.after[0]) for evaluation in pipeline.evaluations),
    }
    method = costs["profile"] + costs["train"]
    result["flops"] = {"paper": method.paper, "executed": method.executed}
    result["ledger"] = [
        {"part": part, **asdict(cost), "new": asdict(run.spent.get(part, Cost()))}
        for part, cost in costs.items()
        if cost.rollouts
    ]
    return result


def score_row(evaluation: Evaluation) -> dict[str, Any]:
    names = {"benchmark": evaluation.benchmark, "policy": evaluation.policy, "step": evaluation.step}
    return names | dict(evaluation.outcome.facts["score"])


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
