"""Runs the variants of a comparison one after another, on shared workers, and sums them up."""

from contextlib import closing
from dataclasses import dataclass
from math import ceil
from pathlib import Path
from statistics import fmean
from typing import Any, Self

from sgpo_core.cluster.group import WorkerGroup
from sgpo_core.cluster.hardware import Demands
from sgpo_core.commands.checks import check_before_work
from sgpo_core.commands.report import record_of
from sgpo_core.config.settings import Settings
from sgpo_core.cost.ledger import MEASURES
from sgpo_core.evaluation.comparison import Rates, flops_to_reach, paired_difference
from sgpo_core.evaluation.scores import pass_rates
from sgpo_core.report.record import FinishedRun
from sgpo_core.report.variants import Variant, check_target
from sgpo_core.stages.dag import Pipeline
from sgpo_core.stages.grades import read_grades
from sgpo_core.stages.report import REPORT, ReportStage
from sgpo_core.stages.stage import Executor, Outcome, Stage, make
from sgpo_core.stages.user_files import UserFiles
from sgpo_core.stages.workspace import Events
from sgpo_core.store.digests import digest
from sgpo_core.store.store import Store

_EVALUATIONS = 5


@dataclass(frozen=True)
class _Finished:
    record: FinishedRun
    rates: Rates
    trained: tuple[Path, str]
    """The store and the last phase's key."""
    artifacts: list[str]


class Comparison:
    """Enter it, `run` everything in its `schedule`, then `finish`."""

    def __init__(
        self,
        variants: list[Variant],
        store: Store,
        events: Events,
        target: float | None = None,
        files: UserFiles | None = None,
    ) -> None:
        check_target(target)
        self._variants, self._store, self._events, self._target = variants, store, events, target
        self._resources_vary = any(variant.runs[0].resources != variants[0].runs[0].resources for variant in variants)
        self._files = files or UserFiles()
        self._workers: tuple[object, WorkerGroup] | None = None
        self._finished: dict[str, list[_Finished]] = {variant.name: [] for variant in variants}

    def __enter__(self) -> Self:
        """Reads every variant's model, verifier and problems, so that the last cannot fail on them hours later."""
        checked = []
        for variant in self._variants:
            settings = variant.runs[0]
            if self._resources_vary:
                with closing(WorkerGroup(settings.resources, self._events.say, Demands.of(settings.train))) as workers:
                    workers.choose()
            own = (settings.plan, settings.train.objective) if settings.plan.is_users or settings.plan.table else None
            inputs = (
                settings.model_dump(exclude={"plan", "train", "profile", "resources"}),
                settings.train.lora_rank,
                own,
            )
            if inputs not in checked:
                checked.append(inputs)
                pipeline = Pipeline(settings, self._store_for(settings), self._events, make, self._files)
                with pipeline.workspace.opened("check"):
                    check_before_work(pipeline, trains=True)
                    pipeline.problems()
                    pipeline.read_benchmarks()
        return self

    def __exit__(self, *_: object) -> None:
        self._close_workers()

    def schedule(self) -> list[tuple[str, Settings]]:
        """Seed by seed, so that a comparison that is cut short has whole pairs in the store."""
        runs = [(variant.name, settings) for variant in self._variants for settings in variant.runs]
        return sorted(runs, key=lambda run: run[1].seed)

    def run(self, variant: str, settings: Settings, events: Events, executor: Executor) -> dict[str, Any]:
        """Returns what `sgpo run` would."""
        store = self._store_for(settings)
        pipeline = Pipeline(settings, store, events, executor, self._files, self._workers_for(settings))
        with pipeline.workspace.opened("compare"):
            check_before_work(pipeline, trains=True)
            pipeline.evaluate_every = settings.eval.every or _evaluation_interval(settings, pipeline.plan())
            pipeline.everything()
            rates = {
                (benchmark, problem_id): rate
                for benchmark in pipeline.benchmarks
                for problem_id, rate in pass_rates(read_grades(pipeline.evaluation("final", benchmark))).items()
            }
            record, trained = record_of(pipeline), (store.root, pipeline.final().key)
            artifacts = [evaluation.artifact.name for evaluation in pipeline.evaluations]
            self._finished[variant].append(_Finished(record, rates, trained, artifacts))
        return record.result

    def finish(self, executor: Executor) -> dict[str, Any]:
        """Writes the report, and returns the `--json` object."""
        self._close_workers()
        result = _summarise(self._finished, self._target)

        def page() -> str:
            from sgpo_core.report.page import comparison_page

            return comparison_page(result, {name: runs[0].record for name, runs in self._finished.items()})

        artifacts = [name for runs in self._finished.values() for each in runs for name in each.artifacts]
        labels = {"variants": list(self._finished), "target": result["target"], "results": digest([result, artifacts])}
        workspace = Pipeline(self._variants[0].runs[0], self._store, self._events).workspace
        stage = ReportStage(workspace, "report-comparison", (), labels, page)
        # Other runs made them, so they are parents without being earlier stages of this one.
        stage.manifest.parents = sorted(set(artifacts))
        with workspace.opened("compare-report"):
            report = executor(stage)
        stages = [
            stage | {"variant": name, "seed": each.record.seed}
            for name, runs in self._finished.items()
            for each in runs
            for stage in each.record.result["stages"]
        ]
        return result | {"stages": [*stages, report.row()], "report": str(report.artifact.path / REPORT)}

    def _store_for(self, settings: Settings) -> Store:
        """Most resources are in no key, so in one store every variant would be handed the first one's results."""
        if not self._resources_vary:
            return self._store
        name = digest(settings.resources.model_dump(mode="json"))[:8]
        return Store(self._store.root / "resources" / name, self._events.say)

    def _workers_for(self, settings: Settings) -> WorkerGroup:
        resources, demands = wanted = settings.resources, Demands.of(settings.train)
        if self._workers is None or self._workers[0] != wanted:
            self._close_workers()
            self._workers = wanted, WorkerGroup(resources, self._events.say, demands)
        return self._workers[1]

    def _close_workers(self) -> None:
        held, self._workers = self._workers, None
        if held:
            held[1].close()


def _evaluation_interval(settings: Settings, plan: Outcome[Stage]) -> int:
    """Gives short and long runs about as many points, so that FLOPs to a score are as fine for each."""
    phases = plan.facts["plan"]["phases"]
    steps = sum(ceil((phase["learnable"] + phase["unsolved"]) / settings.train.batch_prompts) for phase in phases)
    if settings.plan.method.resamples:
        # A step then takes two batches or more unless every group is mixed.
        steps = ceil(steps / 2)
    return ceil(min(steps, settings.train.max_steps or steps) / _EVALUATIONS)


def _summarise(finished: dict[str, list[_Finished]], target: float | None) -> dict[str, Any]:
    baseline, *others = finished
    if target is None:
        target = fmean(each.record.curve[-1]["avg"] for each in finished[baseline])
    runs = {name: [_run_row(name, each.record, target) for each in own] for name, own in finished.items()}
    first_trained = {own[0].trained: name for name, own in reversed(finished.items())}
    same_as = {name: first for name, own in finished.items() if (first := first_trained[own[0].trained]) != name}
    return {
        "baseline": baseline,
        "target": target,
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


def _differences(name: str, runs: list[_Finished], baseline: list[_Finished]) -> list[dict[str, Any]]:
    """Over all benchmarks (None), and on each if there are several."""
    benchmarks = list(dict.fromkeys(benchmark for benchmark, _ in runs[0].rates))
    rows = []
    for benchmark in [None, *(benchmarks if len(benchmarks) > 1 else [])]:
        ours = [{key: rate for key, rate in each.rates.items() if benchmark in (None, key[0])} for each in runs]
        found = paired_difference(ours, [each.rates for each in baseline])
        unpaired = {"difference": None, "interval": None, "seeds": len(runs), "problems": 0}
        rows.append({"variant": name, "benchmark": benchmark} | (found or unpaired))
    return rows
