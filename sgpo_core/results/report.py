"""Gathers a run's report from its stages."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import polars as pl

from sgpo_core.cost.ledger import MEASURES
from sgpo_core.evaluation.scores import judged, pass_rates
from sgpo_core.report.record import FinishedRun, ShownProblem
from sgpo_core.report.tables import Table
from sgpo_core.results.results import Results
from sgpo_core.results.shown_settings import shown_settings
from sgpo_core.results.summary import summary_of
from sgpo_core.stages.made import Made
from sgpo_core.stages.report import ReportStage
from sgpo_core.store.digests import digest
from sgpo_core.store.records import Role

REPORT_ROLE = Role(part="report", name="report")
_ANSWERS_SHOWN = 3


def report_stage(run: Results, stages: Sequence[Made], estimate: Callable[[], Sequence[Table]] = tuple) -> ReportStage:
    """In a dry run, `stages` has some that the results lack."""

    def page() -> str:
        from sgpo_core.report.page import run_page

        return run_page(replace(record_of(run), estimate=estimate()))

    shown = tuple(own for own in stages if own.kind in ("profile", "plan", "phase", "evaluation"))
    labels = {"name": run.settings.name, "settings": digest(shown_settings(run.settings))}
    return ReportStage(shown, labels, page=page)


def record_of(run: Results) -> FinishedRun:
    settings, steps = run.settings, _steps(run)
    model = Path(settings.model).name if Path(settings.model).is_absolute() else settings.model
    examples = [example for benchmark in run.before_and_after for example in _examples(run, benchmark)]
    facts = summary_of(run), steps, _curve(run, steps), examples, f"weights/{run.last.key}", run.title
    return FinishedRun(model, settings.plan.name, settings.seed, shown_settings(settings), *facts)


def _steps(run: Results) -> pl.DataFrame:
    """A profile is charged before the first step that was planned from it."""
    if (steps := run.steps).is_empty():
        return steps
    paid = [*run.profile_samples, *filter(None, [run.supervised.get("before")])]
    for measure in MEASURES:
        costs = {
            phase.role.name: float(
                sum(getattr(own.cost, measure) for own in paid if own.role.epoch <= phase.role.epoch)
            )
            for phase in run.phases
        }
        spent = pl.col("phase").replace_strict(costs) + pl.col(f"flops_{measure}").cum_sum()
        steps = steps.with_columns(spent.alias(f"spent_{measure}"))
    return steps


def _curve(run: Results, steps: pl.DataFrame) -> list[dict[str, Any]]:
    spent = {row["step"]: {name: int(row[f"spent_{name}"]) for name in MEASURES} for row in steps.to_dicts()}
    spent[0] = dict.fromkeys(MEASURES, 0)
    # The base has had the warm start, and the final model the instruction tuning.
    for when, outcome in run.supervised.items():
        step, cost = 0 if when == "before" else max(spent), outcome.cost
        spent[step] = {name: spent[step][name] + int(getattr(cost, name)) for name in MEASURES}
    scores: dict[int, dict[str, Any]] = {}
    # The last step may be evaluated twice. The final score is the one that tables show.
    for score in sorted((own.score for own in run.evaluations), key=lambda score: score["policy"] == "step"):
        scores.setdefault(score["step"] or 0, {}).setdefault(score["benchmark"], score)
    return [
        {"step": step, "avg": fmean(score["avg"] for score in own.values()), "flops": spent[step], "scores": own}
        for step, own in sorted(scores.items())
    ]


def _examples(run: Results, benchmark: str) -> list[ShownProblem]:
    """The problems that training helped most, typically and least, so that the choice flatters nothing."""
    evaluations = run.before_and_after[benchmark]
    base, final = (pass_rates(evaluation.grades) for evaluation in evaluations)
    ranked = sorted(base.keys() & final.keys(), key=lambda problem: (base[problem] - final[problem], problem))
    picked: dict[str, str] = {}
    for why, place in (("best change", 0), ("median change", len(ranked) // 2), ("worst change", -1)) if ranked else ():
        picked.setdefault(ranked[place], why)
    problems = run.benchmark(evaluations[0].scored).filter(pl.col("problem_id").is_in(picked))
    completions: dict[str, list[dict[str, Any]]] = {problem: [] for problem in picked}
    for evaluation in evaluations if picked else ():
        samples = judged(evaluation.grades).join(run.texts(evaluation.samples, problems), on=["problem_id", "index"])
        for (problem,), own in samples.sort("index").group_by("problem_id"):
            counts = {"successes": (own["verdict"] == "right").sum(), "samples": len(own)}
            answers = own.select("text", "verdict").head(_ANSWERS_SHOWN).to_dicts()
            completions[problem].append({"policy": evaluation.policy, "answers": answers} | counts)
    rows = {row["problem_id"]: row for row in problems.to_dicts()}
    return [
        ShownProblem(benchmark, rows[own]["problem"], rows[own]["answer"], why, completions[own])
        for own, why in picked.items()
    ]
