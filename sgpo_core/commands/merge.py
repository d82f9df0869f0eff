"""Merging: θ₀ + α(θ − θ₀) for a tuned model θ and its origin θ₀, and the scores of all three."""

from dataclasses import replace
from typing import Any

from sgpo_core.commands.checks import check_before_work
from sgpo_core.errors import InputError
from sgpo_core.stages.dag import Pipeline
from sgpo_core.stages.grades import read_score
from sgpo_core.stages.merge import Given, Merged, MergeStage
from sgpo_core.stages.policy import Policy, numerics
from sgpo_core.stages.training import Trained


def run_merge(pipeline: Pipeline) -> dict[str, Any]:
    """Returns the `--json` object."""
    settings, workspace = pipeline.settings, pipeline.workspace
    with workspace.opened("merge"):
        check_before_work(pipeline, trains=not settings.merge.tuned)
        problems = pipeline.problems()
        pipeline.read_benchmarks()
        untuned, tuned = _ends(pipeline)
        calibration = replace(problems, limit=min(settings.merge.problems, len(problems.frame)))
        spec = settings.merge, calibration, settings.sampling, numerics(settings.resources, sampling=True)
        outcome = pipeline.execute(MergeStage(workspace, "merge", untuned, tuned, *spec))
        merged = Merged(workspace, untuned.model, outcome)
        for label, policy in {"untuned": untuned, "tuned": tuned, "merged": merged}.items():
            pipeline.score(label, None, policy)
    return {
        "stages": [outcome.row() for outcome in pipeline.outcomes.values()],
        "merge": outcome.facts,
        "scores": [read_score(evaluation) for evaluation in pipeline.evaluations],
        "model": merged.folder(),
    }


def _ends(pipeline: Pipeline) -> tuple[Policy, Policy]:
    settings, base = pipeline.settings, pipeline.specs.base()
    if not (tuned := pipeline.workspace.files.tuned(settings)):
        return Trained.by(pipeline.train()) if settings.sft.after else pipeline.start(), pipeline.final()
    if tuned.tokenizer.get_vocab() != base.model.tokenizer.get_vocab():
        raise InputError(f"merge.tuned = {tuned.name} has another tokenizer than {base.model.name}.")
    return base, Given(pipeline.workspace, base.model, tuned)
