"""Sums up finished runs side by side, whether a comparison trained them or they were found in the store."""

from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from sgpo_core.cost.ledger import MEASURES
from sgpo_core.evaluation.comparison import Rates, flops_to_reach, paired_difference
from sgpo_core.evaluation.scores import pass_rates
from sgpo_core.report.record import CURVES, FinishedRun
from sgpo_core.results.report import record_of
from sgpo_core.results.results import Results
from sgpo_core.stages.report import ReportStage
from sgpo_core.store.digests import digest
from sgpo_core.store.upkeep import dotted


@dataclass(frozen=True)
class Finished:
    record: FinishedRun
    rates: Rates
    trained: tuple[Path, str]
    """The store and the last phase's key."""
    evaluations: list[str]
    settings: dict[str, Any]

    @classmethod
    def of(cls, run: Results) -> "Finished":
        rates = {
            (benchmark, problem_id): rate
            for benchmark, (_, final) in run.before_and_after.items()
            for problem_id, rate in pass_rates(final.grades).items()
        }
        settings = dotted(run.settings.model_dump(mode="json", exclude={"name"})) | run.files
        evaluations = [evaluation.scored.artifact.name for evaluation in run.evaluations]
        return cls(record_of(run), rates, (run.shelf.store.root, run.last.identity()), evaluations, settings)


def compared(finished: dict[str, list[Finished]], target: float | None) -> tuple[dict[str, Any], ReportStage]:
    """The `--json` object, and the stage that writes its report."""
    result = _summarise(finished, target)

    def page() -> str:
        from sgpo_core.report.page import comparison_page

        return comparison_page(result, {name: runs[0].record for name, runs in finished.items()})

    runs = [(name, each) for name, own in finished.items() for each in own]
    artifacts = [evaluation for _, each in runs for evaluation in each.evaluations]
    labels = {"variants": list(finished), "target": result["target"], "results": digest([result, artifacts])}
    stages = [
        stage | {"variant": name, "seed": each.record.seed}
        for name, each in runs
        for stage in each.record.result["stages"]
    ]
    return result | {"stages": stages}, ReportStage((), labels, page=page)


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
        "training": record.steps.select("step", *CURVES).fill_nan(None).to_dict(as_series=False),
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
