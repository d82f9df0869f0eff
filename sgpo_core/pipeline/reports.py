"""The stage that writes a run's HTML report, and what it reads from the other stages."""

from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import polars as pl

from sgpo_core.pipeline.dag import Evaluation, Pipeline
from sgpo_core.pipeline.estimating import estimate_if_possible, estimate_tables
from sgpo_core.pipeline.grades import GRADES
from sgpo_core.pipeline.samples import SamplesStage
from sgpo_core.pipeline.stage import Outcome, Stage, cost_of
from sgpo_core.pipeline.step_log import STEPS
from sgpo_core.pipeline.summary import summarise
from sgpo_core.report.record import Completion, Example, RunRecord
from sgpo_core.store.upkeep import dotted

REPORT = "report.html"

_MEASURES = ("paper", "executed")


class ReportStage(Stage):
    """Cached exactly when the stages that it shows are. Its estimate is for the hardware of the run that made it."""

    kind = "report"

    def __init__(self, pipeline: Pipeline) -> None:
        super().__init__(pipeline.run, "report", _shown(pipeline))
        self._pipeline = pipeline

    def settings(self) -> dict[str, Any]:
        return {"plan": {"strategy": self.run.settings.plan.strategy}}

    def inputs(self) -> dict[str, Any]:
        return {outcome.stage.name: outcome.artifact.name for outcome in self.after}

    def build(self, folder: Path) -> dict[str, Any]:
        from sgpo_core.report.page import run_page

        estimate = estimate_if_possible(self.run)
        record = replace(record_of(self._pipeline), estimate=estimate_tables(estimate) if estimate else ())
        (folder / REPORT).write_text(run_page(record), encoding="utf-8")
        return {}


def write_report(pipeline: Pipeline) -> str | None:
    """For a pipeline that has run everything. Returns the file, or None in a dry run that does not find it."""
    found = pipeline.run.execute(ReportStage(pipeline)).found
    return str(found.path / REPORT) if found else None


def record_of(pipeline: Pipeline) -> RunRecord:
    settings, steps = pipeline.run.settings, _steps(pipeline)
    read: dict[str, Any] = {}
    for outcome in _shown(pipeline):
        for stage in (outcome.stage, *(before.stage for before in outcome.stage.after)):
            read |= dotted(stage.manifest.settings)
    model = Path(settings.model).name if Path(settings.model).is_absolute() else settings.model
    curve = _curve(pipeline, steps)
    examples = [example for benchmark in pipeline.benchmarks for example in _examples(pipeline, benchmark)]
    return RunRecord(model, settings.plan.strategy, settings.seed, read, summarise(pipeline), steps, curve, examples)


def pass_rates(pipeline: Pipeline) -> dict[tuple[str, str], float]:
    """The final model's, by benchmark and problem."""
    return {
        (evaluation.benchmark, problem_id): successes / samples
        for evaluation in pipeline.evaluations
        if evaluation.policy == "final"
        for problem_id, (successes, samples, _) in _by_problem(evaluation).items()
    }


def _shown(pipeline: Pipeline) -> list[Outcome]:
    trained = [*pipeline.phases, *pipeline.supervised.values()]
    return [*pipeline.profiles, *pipeline.plans, *trained, *(each.outcome for each in pipeline.evaluations)]


def _steps(pipeline: Pipeline) -> pl.DataFrame:
    """A profile is charged before the first step that was planned from it."""
    parts, profiles = [], []
    for phase in pipeline.phases:
        plan = phase.stage.after[0]
        profiles += [each for each in pipeline.profiles if each in plan.stage.after and each not in profiles]
        costs = [cost_of(profile.stage.after[0]) for profile in profiles]
        costs += [cost_of(warm) for when, warm in pipeline.supervised.items() if when == "before"]
        spent = {f"spent_{measure}": float(sum(getattr(cost, measure) for cost in costs)) for measure in _MEASURES}
        steps = pl.read_parquet(phase.artifact.path / STEPS, glob=False)
        parts.append(steps.with_columns(phase=pl.lit(phase.stage.name), **spent))
    steps = pl.concat(parts, how="diagonal_relaxed")
    if steps.is_empty():
        return steps
    return steps.with_columns(pl.col(f"spent_{name}") + pl.col(f"flops_{name}").cum_sum() for name in _MEASURES)


def _curve(pipeline: Pipeline, steps: pl.DataFrame) -> list[dict[str, Any]]:
    spent = {row["step"]: {name: int(row[f"spent_{name}"]) for name in _MEASURES} for row in steps.to_dicts()}
    spent[0] = dict.fromkeys(_MEASURES, 0)
    # The base has had the warm start, and the final model the instruction tuning.
    for when, outcome in pipeline.supervised.items():
        step, cost = 0 if when == "before" else max(spent), cost_of(outcome)
        spent[step] = {name: spent[step][name] + int(getattr(cost, name)) for name in _MEASURES}
    scores: dict[int, dict[str, Any]] = {}
    for evaluation in pipeline.evaluations:
        # The last step may be evaluated twice. The final score comes first, and is the one that tables show.
        scores.setdefault(evaluation.step or 0, {}).setdefault(evaluation.benchmark, evaluation.outcome.facts["score"])
    return [
        {"step": step, "avg": fmean(score["avg"] for score in own.values()), "flops": spent[step], "scores": own}
        for step, own in sorted(scores.items())
    ]


def _by_problem(evaluation: Evaluation) -> dict[str, tuple[int, int, str]]:
    """Successes, samples and the first sample's verdict."""
    grades = pl.read_parquet(evaluation.outcome.artifact.path / GRADES, glob=False).sort("problem_id", "index")
    counts = grades.group_by("problem_id", maintain_order=True).agg(
        successes=(pl.col("verdict") == "right").sum(), samples=pl.len(), first=pl.first("verdict")
    )
    return {row[0]: row[1:] for row in counts.rows()}


def _examples(pipeline: Pipeline, benchmark: str) -> list[Example]:
    """The problems that training helped most, typically and least, so that the choice flatters nothing."""
    own = {each.policy: each for each in pipeline.evaluations if each.benchmark == benchmark}
    counts = {policy: _by_problem(own[policy]) for policy in ("base", "final")}
    ranked = sorted(counts["base"], key=lambda problem: counts["base"][problem][0] - counts["final"][problem][0])
    picked: dict[str, str] = {}
    for why, place in (("best change", 0), ("median change", len(ranked) // 2), ("worst change", -1)):
        picked.setdefault(ranked[place], why)
    completions: dict[str, list[Completion]] = {problem: [] for problem in picked}
    for policy, by_problem in counts.items():
        stage = own[policy].outcome.stage.after[0].stage
        assert isinstance(stage, SamplesStage)
        texts = dict(stage.read(["problem_id", "index", "text"]).filter(index=0).select("problem_id", "text").rows())
        for problem in picked:
            successes, samples, verdict = by_problem[problem]
            completions[problem].append(Completion(policy, texts[problem], verdict, successes, samples))
    rows = {problem: pipeline.benchmarks[benchmark].row(problem) for problem in picked}
    return [
        Example(benchmark, row["problem"], row["answer"], picked[id_], completions[id_]) for id_, row in rows.items()
    ]
