"""Sums up finished runs side by side, whether a comparison trained them or they were found in the store."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from sgpo_core.commands.report import record_of
from sgpo_core.commands.runs import find_run
from sgpo_core.cost.ledger import MEASURES
from sgpo_core.errors import InputError
from sgpo_core.evaluation.comparison import Rates, flops_to_reach, paired_difference
from sgpo_core.evaluation.scores import pass_rates
from sgpo_core.report.record import FinishedRun
from sgpo_core.report.variants import check_target
from sgpo_core.stages.grades import read_grades
from sgpo_core.stages.report import REPORT, ReportStage
from sgpo_core.stages.results import Results
from sgpo_core.stages.stage import Executor
from sgpo_core.stages.workspace import Events, Workspace
from sgpo_core.store.digests import digest
from sgpo_core.store.store import Store
from sgpo_core.store.upkeep import dotted


@dataclass(frozen=True)
class Finished:
    record: FinishedRun
    rates: Rates
    trained: tuple[Path, str]
    """The store and the last phase's key."""
    artifacts: list[str]
    settings: dict[str, Any]

    @classmethod
    def of(cls, run: Results) -> "Finished":
        rates = {
            (benchmark, problem_id): rate
            for benchmark, (_, final) in run.before_and_after.items()
            for problem_id, rate in pass_rates(read_grades(final)).items()
        }
        settings = dotted(run.settings.model_dump(mode="json", exclude={"name"}))
        # These files may have been edited between two runs with the same settings.
        settings["the verifier's source"] = run.phases[-1].artifact.manifest.settings["reward"].get("source", "")[:8]
        settings["the training data"] = " ".join(
            digest(own.artifact.manifest.inputs["data"])[:8] for own in run.sources.values()
        )
        artifacts = [evaluation.artifact.name for evaluation in run.evaluations]
        return cls(record_of(run), rates, (run.workspace.store.root, run.last.key), artifacts, settings)


def compare_runs(
    store: Store, wanted: Sequence[str], target: float | None, events: Events, executor: Executor
) -> dict[str, Any]:
    """It trains and samples nothing. The first run is the baseline."""
    check_target(target)
    runs = [find_run(store, name) for name in wanted]
    if len({run.record.id for run in runs}) < max(2, len(runs)):
        raise InputError("A comparison needs two or more runs, each named once.")
    titles, finished = Counter(run.title for run in runs), {}
    for run in runs:
        with run.opened("check", events) as results:
            if not results.before_and_after:
                remedy = "Evaluate it first" if run.settings.data.eval else "Run it again with a data.eval"
                raise InputError(f"The run {run.title} has no scores. {remedy}.")
            finished[run.title if titles[run.title] == 1 else f"{run.title} ({run.record.id})"] = [Finished.of(results)]
    return report_comparison(finished, target, runs[0].results(events).workspace, executor)


def report_comparison(
    finished: dict[str, list[Finished]], target: float | None, workspace: Workspace, executor: Executor
) -> dict[str, Any]:
    """Writes the report, and returns the `--json` object."""
    result = _summarise(finished, target)

    def page() -> str:
        from sgpo_core.report.page import comparison_page

        return comparison_page(result, {name: runs[0].record for name, runs in finished.items()})

    artifacts = [name for runs in finished.values() for each in runs for name in each.artifacts]
    labels = {"variants": list(finished), "target": result["target"], "results": digest([result, artifacts])}
    stage = ReportStage(workspace, "report-comparison", dict, labels, page)
    # Other runs made them, so they are parents without being earlier stages of this one.
    stage.manifest.parents = sorted(set(artifacts))
    with workspace.opened("compare-report"):
        report = executor(stage)
    stages = [
        stage | {"variant": name, "seed": each.record.seed}
        for name, runs in finished.items()
        for each in runs
        for stage in each.record.result["stages"]
    ]
    return result | {"stages": [*stages, report.row()], "report": str(report.artifact.path / REPORT)}


def _differing(settings: list[dict[str, Any]]) -> dict[str, list[Any]]:
    values = {name: [own.get(name) for own in settings] for each in settings for name in each}
    return {name: own for name, own in values.items() if any(value != own[0] for value in own)}


def _summarise(finished: dict[str, list[Finished]], target: float | None) -> dict[str, Any]:
    baseline, *others = finished
    if target is None:
        target = fmean(each.record.curve[-1]["avg"] for each in finished[baseline])
    runs = {name: [_run_row(name, each.record, target) for each in own] for name, own in finished.items()}
    first_trained = {own[0].trained: name for name, own in reversed(finished.items())}
    same_as = {name: first for name, own in finished.items() if (first := first_trained[own[0].trained]) != name}
    return {
        "baseline": baseline,
        "target": target,
        "settings": _differing([own[0].settings for own in finished.values()]),
        "runs": [row for rows in runs.values() for row in rows],
        "variants": [_variant_row(name, rows, target) | {"same_as": same_as.get(name)} for name, rows in runs.items()],
        "differences": [row for name in others for row in _differences(name, finished[name], finished[baseline])],
    }


def _run_row(variant: str, record: FinishedRun, target: float) -> dict[str, Any]:
    curve = [{name: point[name] for name in ("step", "avg", "flops")} for point in record.curve]
    method = [part for part in record.result["ledger"] if part["part"] != "evaluate"]
    return {
        "variant": variant,
        "strategy": record.strategy,
        "seed": record.seed,
        "avg": curve[-1]["avg"],
        "flops": record.result["flops"],
        "profiling": record.profiling,
        "rollouts": sum(part["rollouts"] for part in method),
        "device_seconds": sum(part["device_seconds"] for part in method),
        "scores": record.result["scores"],
        "curve": curve,
        "to_target": _to_target([curve], target),
    }


def _variant_row(name: str, runs: list[dict[str, Any]], target: float) -> dict[str, Any]:
    finals = [run["avg"] for run in runs]
    return {
        "name": name,
        "seeds": len(runs),
        "base": runs[0]["curve"][0]["avg"],
        **{field: fmean(run[field] for run in runs) for field in ("avg", "rollouts", "device_seconds")},
        "range": [min(finals), max(finals)],
        "flops": {measure: fmean(run["flops"][measure] for run in runs) for measure in MEASURES},
        "to_target": _to_target([run["curve"] for run in runs], target),
        "seeds_reaching": sum(run["to_target"] is not None for run in runs),
    }


def _to_target(curves: list[list[dict[str, Any]]], target: float) -> dict[str, float | None] | None:
    spent = {
        measure: flops_to_reach([[(p["flops"][measure], p["avg"]) for p in curve] for curve in curves], target)
        for measure in MEASURES
    }
    return None if None in spent.values() else spent


def _differences(name: str, runs: list[Finished], baseline: list[Finished]) -> list[dict[str, Any]]:
    """Over all benchmarks (None), and on each if there are several."""
    benchmarks = list(dict.fromkeys(benchmark for benchmark, _ in runs[0].rates))
    rows = []
    for benchmark in [None, *(benchmarks if len(benchmarks) > 1 else [])]:
        ours = [{key: rate for key, rate in each.rates.items() if benchmark in (None, key[0])} for each in runs]
        found = paired_difference(ours, [each.rates for each in baseline])
        unpaired = {"difference": None, "interval": None, "seeds": len(runs), "problems": 0}
        rows.append({"variant": name, "benchmark": benchmark} | (found or unpaired))
    return rows
