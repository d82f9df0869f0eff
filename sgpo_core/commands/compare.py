"""Runs the variants of a comparison one after another, on shared workers."""

from contextlib import closing
from dataclasses import replace
from math import ceil
from typing import Any, Self

from sgpo_core.commands.checks import check_before_work
from sgpo_core.commands.comparison import Finished, report_comparison
from sgpo_core.commands.summary import summarise
from sgpo_core.config.settings import Settings
from sgpo_core.engines.group import WorkerGroup
from sgpo_core.engines.hardware import Demands
from sgpo_core.report.variants import Variant, check_target
from sgpo_core.stages.dag import Pipeline
from sgpo_core.stages.stage import Executor, Outcome, Stage, make
from sgpo_core.stages.user_files import UserFiles
from sgpo_core.stages.workspace import Events
from sgpo_core.store.digests import digest
from sgpo_core.store.store import Store

_EVALUATIONS = 5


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
        self._finished: dict[str, list[Finished]] = {variant.name: [] for variant in variants}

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
        store, title = self._store_for(settings), f"{variant}, seed {settings.seed}"
        settings = settings.model_copy(update={"name": settings.name and f"{settings.name}, {title}"[:100].strip()})
        pipeline = Pipeline(settings, store, events, executor, self._files, self._workers_for(settings))
        pipeline.workspace.title = settings.name or title
        with pipeline.workspace.opened("compare"):
            check_before_work(pipeline, trains=True)
            pipeline.evaluate_every = settings.eval.every or _evaluation_interval(settings, pipeline.plan())
            pipeline.everything()
            result, finished = summarise(pipeline), Finished.of(pipeline.results())
        self._finished[variant].append(replace(finished, record=replace(finished.record, result=result)))
        return result

    def finish(self, executor: Executor) -> dict[str, Any]:
        """Writes the report, and returns the `--json` object."""
        self._close_workers()
        workspace = Pipeline(self._variants[0].runs[0], self._store, self._events).workspace
        return report_comparison(self._finished, self._target, workspace, executor)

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
