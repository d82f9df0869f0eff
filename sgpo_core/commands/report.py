"""Gathers a run's report from its stages."""

from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import polars as pl

from sgpo_core.commands.estimate import estimate_if_possible
from sgpo_core.commands.summary import summarise
from sgpo_core.cost.display import estimate_tables
from sgpo_core.cost.ledger import MEASURES
from sgpo_core.evaluation.scores import judged, pass_rates
from sgpo_core.report.record import FinishedRun, ShownProblem
from sgpo_core.stages.dag import Pipeline
from sgpo_core.stages.grades import read_grades, read_score
from sgpo_core.stages.report import REPORT, ReportStage
from sgpo_core.stages.stage import Outcome, Stage
from sgpo_core.stages.step_log import STEPS
from sgpo_core.store.upkeep import dotted


def write_report(pipeline: Pipeline) -> str | None:
    """For a pipeline that has run everything. Returns the file, or None in a dry run that does not find it."""

    def page() -> str:
        from sgpo_core.report.page import run_page

        estimate = estimate_if_possible(pipeline)
        return run_page(replace(record_of(pipeline), estimate=estimate_tables(estimate) if estimate else ()))

    labels = {"plan": {"strategy": pipeline.settings.plan.name}}
    found = pipeline.execute(ReportStage(pipeline.workspace, "report", _shown(pipeline), labels, page)).found
    return str(found.path / REPORT) if found else None


def record_of(pipeline: Pipeline) -> FinishedRun:
    settings, steps = pipeline.settings, _steps(pipeline)
    read: dict[str, Any] = {}
    for outcome in _shown(pipeline):
        for stage in (outcome.stage, *(before.stage for before in outcome.stage.after)):
            read |= dotted(stage.manifest.settings)
    model = Path(settings.model).name if Path(settings.model).is_absolute() else settings.model
    curve = _curve(pipeline, steps)
    examples = [example for benchmark in pipeline.benchmarks for example in _examples(pipeline, benchmark)]
    return FinishedRun(model, settings.plan.name, settings.seed, read, summarise(pipeline), steps, curve, examples)


def _shown(pipeline: Pipeline) -> list[Outcome[Stage]]:
    trained = [*pipeline.phases, *pipeline.supervised.values()]
    return [*pipeline.profiles, *filter(None, [pipeline.visits]), *pipeline.plans, *trained, *pipeline.evaluations]


def _steps(pipeline: Pipeline) -> pl.DataFrame:
    """A profile is charged before the first step that was planned from it."""
    parts = []
    for phase in pipeline.phases:
        costs = [outcome.cost for outcome in phase.stage.budget.paid]
        spent = {f"spent_{measure}": float(sum(getattr(cost, measure) for cost in costs)) for measure in MEASURES}
        steps = pl.read_parquet(phase.artifact.path / STEPS, glob=False)
        parts.append(steps.with_columns(phase=pl.lit(phase.stage.name), **spent))
    steps = pl.concat(parts, how="diagonal_relaxed")
    if steps.is_empty():
        return steps
    return steps.with_columns(pl.col(f"spent_{name}") + pl.col(f"flops_{name}").cum_sum() for name in MEASURES)


def _curve(pipeline: Pipeline, steps: pl.DataFrame) -> list[dict[str, Any]]:
    spent = {row["step"]: {name: int(row[f"spent_{name}"]) for name in MEASURES} for row in steps.to_dicts()}
    spent[0] = dict.fromkeys(MEASURES, 0)
    # The base has had the warm start, and the final model the instruction tuning.
    for when, outcome in pipeline.supervised.items():
        step, cost = 0 if when == "before" else max(spent), outcome.cost
        spent[step] = {name: spent[step][name] + int(getattr(cost, name)) for name in MEASURES}
    scores: dict[int, dict[str, Any]] = {}
    for score in map(read_score, pipeline.evaluations):
        # The last step may be evaluated twice. The final score comes first, and is the one that tables show.
        scores.setdefault(score["step"] or 0, {}).setdefault(score["benchmark"], score)
    return [
        {"step": step, "avg": fmean(score["avg"] for score in own.values()), "flops": spent[step], "scores": own}
        for step, own in sorted(scores.items())
    ]


def _examples(pipeline: Pipeline, benchmark: str) -> list[ShownProblem]:
    """The problems that training helped most, typically and least, so that the choice flatters nothing."""
    evaluations = {policy: pipeline.evaluation(policy, benchmark) for policy in ("base", "final")}
    base, final = (pass_rates(read_grades(evaluation)) for evaluation in evaluations.values())
    ranked = sorted(base.keys() & final.keys(), key=lambda problem: (base[problem] - final[problem], problem))
    picked: dict[str, str] = {}
    for why, place in (("best change", 0), ("median change", len(ranked) // 2), ("worst change", -1)) if ranked else ():
        picked.setdefault(ranked[place], why)
    completions: dict[str, list[dict[str, Any]]] = {problem: [] for problem in picked}
    for policy, evaluation in evaluations.items():
        grades = judged(read_grades(evaluation)).filter(pl.col("problem_id").is_in(picked))
        right = (pl.col("verdict") == "right").sum()
        firsts = grades.group_by("problem_id").agg(pl.first("index", "verdict"), successes=right, samples=pl.len())
        for row in evaluation.stage.samples.stage.texts(firsts).to_dicts():
            completions[row["problem_id"]].append(row | {"policy": policy})
    rows = {problem: pipeline.benchmarks[benchmark].row(problem) for problem in picked}
    return [
        ShownProblem(benchmark, row["problem"], row["answer"], picked[id_], completions[id_])
        for id_, row in rows.items()
    ]
