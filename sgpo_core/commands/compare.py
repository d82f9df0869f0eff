"""`sgpo compare`: run several strategies, seeds or settings on shared workers, or set finished runs side by side."""

from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from math import ceil
from typing import Any, Self

from sgpo_core.commands.arguments import Launch, Output, add_recipe, count
from sgpo_core.commands.checks import check_before_work, check_rewards, check_training, is_untrained
from sgpo_core.commands.run import summarise
from sgpo_core.commands.session import Session
from sgpo_core.commands.terminal import Shown
from sgpo_core.config.settings import Settings
from sgpo_core.config.titles import LONGEST_NAME, shortened
from sgpo_core.engines.group import WorkerGroup
from sgpo_core.engines.hardware import Demands
from sgpo_core.errors import InputError
from sgpo_core.pipeline import run as pipeline
from sgpo_core.pipeline.disk import peak_disk, saving_bytes
from sgpo_core.pipeline.profiling import Planned
from sgpo_core.pipeline.reading import read_inputs
from sgpo_core.pipeline.training import IsDue
from sgpo_core.report.comparison import comparison_tables
from sgpo_core.report.variants import Variant, check_target, load_variants
from sgpo_core.results.comparison import Finished, compared
from sgpo_core.results.named_runs import with_runs_found
from sgpo_core.results.runs import find_run
from sgpo_core.stages.cache import Runner, directly
from sgpo_core.stages.log import Events, Silent
from sgpo_core.stages.plan import planned_steps
from sgpo_core.stages.report import REPORT
from sgpo_core.store.digests import digest
from sgpo_core.store.migrations import open_store
from sgpo_core.store.records import Role
from sgpo_core.store.store import Store

_EVALUATIONS = 5


def add_arguments(parser: ArgumentParser) -> None:
    add_recipe(parser)
    parser.add_argument("more", nargs="*", metavar="RUN", help="with two or more finished runs, nothing is trained")
    parser.add_argument("--run", action="append", default=[], dest="runs", help="the same as a RUN")
    parser.add_argument("--strategies", metavar="A,B", help="values of plan.strategy (the recipe's)")
    parser.add_argument("--seeds", type=count, default=1, metavar="N", help="seeds for each (1)")
    parser.add_argument("--sweep", action="append", default=[], metavar="KEY=A,B", help="values of any setting")
    parser.add_argument("--target", type=float, metavar="SCORE", help="report the FLOPs that reach this avg@k")


def main(arguments: Namespace) -> Output | Launch:
    check_target(arguments.target)
    if not (arguments.more or arguments.runs):
        load_variants(arguments.recipe, arguments.overrides, arguments.strategies, arguments.sweep, arguments.seeds)
        own = {name: getattr(arguments, name) for name in ("strategies", "seeds", "target")}
        return Launch("compare", own | {"sweeps": arguments.sweep}, _shown)
    if arguments.strategies or arguments.sweep or arguments.overrides or arguments.seeds > 1:
        raise InputError("Finished runs are compared as they are, without --strategies, --sweep, --seeds or --set.")
    wanted = [*filter(None, [arguments.recipe]), *arguments.more, *arguments.runs]
    result = compare_runs(Session.in_terminal(arguments), wanted, arguments.target)
    return result, _shown(result)


def _shown(result: dict[str, Any]) -> list[Shown]:
    return [*comparison_tables(result), f"\nReport: {result['report']}"]


def compare_runs(session: Session, wanted: Sequence[str], target: float | None) -> dict[str, Any]:
    """It trains and samples nothing. The first run is the baseline."""
    check_target(target)
    runs = [find_run(session.store, name) for name in wanted]
    if len({run.record.id for run in runs}) < max(2, len(runs)):
        raise InputError("A comparison needs two or more runs, each named once.")
    titles, finished = Counter(run.title for run in runs), {}
    for run in runs:
        with run.opened("compare") as results:
            if not results.before_and_after:
                remedy = "Evaluate it first" if run.settings.data.eval else "Run it again with a data.eval"
                raise InputError(f"The run {run.title} has no scores. {remedy}.")
            finished[run.title if titles[run.title] == 1 else f"{run.title} ({run.record.id})"] = [Finished.of(results)]
    return _report(session, runs[0].settings, finished, target)


def _report(
    session: Session, first: Settings, finished: dict[str, list[Finished]], target: float | None
) -> dict[str, Any]:
    result, stage = compared(finished, target)
    with session.opened(first, "compare-report", resumable=False) as (_, cache):
        made = cache.get(stage, Role(part="report", name="report-comparison"))
    return result | {"stages": [*result["stages"], made.row()], "report": str(made.path / REPORT)}


class Comparison:
    """Enter it, `run` everything in its `schedule`, then `finish`."""

    def __init__(self, session: Session, variants: list[Variant], target: float | None = None) -> None:
        check_target(target)
        variants = [
            replace(own, runs=tuple(with_runs_found(each, session.store) for each in own.runs)) for own in variants
        ]
        self._session, self._variants, self._target = session, variants, target
        self._resources_vary = any(variant.runs[0].resources != variants[0].runs[0].resources for variant in variants)
        self._workers: tuple[object, WorkerGroup] | None = None
        self._finished: dict[str, list[Finished]] = {variant.name: [] for variant in variants}

    def __enter__(self) -> Self:
        """Reads every variant's model, verifier and problems, so that the last cannot fail on them hours later."""
        checked = []
        for variant in self._variants:
            settings = variant.runs[0]
            if self._resources_vary:
                with closing(
                    WorkerGroup(settings.resources, self._session.events.say, Demands.of(settings.train))
                ) as workers:
                    workers.choose()
            own = (settings.plan, settings.train.objective) if settings.plan.is_users or settings.plan.table else None
            inputs = (
                settings.model_dump(exclude={"plan", "train", "profile", "resources"}),
                settings.train.lora_rank,
                own,
            )
            if inputs not in checked:
                checked.append(inputs)
                session = replace(self._session, store=self._store_for(settings), runner=directly)
                with session.opened(settings, "check", resumable=False) as (setup, cache):
                    check_rewards(setup, cache, trains=True)
                    check_training(setup, cache)
                    read_inputs(setup, cache)
        self._require_disk()
        return self

    def _require_disk(self) -> None:
        """For what all the runs leave behind. Each also checks for its own peak."""
        needed = 0
        for _, settings in self.schedule():
            with replace(self._session, store=self._store_for(settings), events=Silent()).looking(settings) as own:
                needed += peak_disk(own[0]) - saving_bytes(own[0]) if is_untrained(*own) else 0
        self._session.store.require_space(needed, "Keeping the comparison's models")

    def __exit__(self, *_: object) -> None:
        self._close_workers()

    def schedule(self) -> list[tuple[str, Settings]]:
        """Seed by seed, so that a comparison that is cut short has whole pairs in the store."""
        runs = [(variant.name, settings) for variant in self._variants for settings in variant.runs]
        return sorted(runs, key=lambda run: run[1].seed)

    def run(self, variant: str, settings: Settings, events: Events, runner: Runner) -> dict[str, Any]:
        """Returns what `sgpo run` would."""
        store, title = self._store_for(settings), title_in_comparison(variant, settings)
        settings = settings.model_copy(update={"name": settings.name and shortened(title, LONGEST_NAME)})
        session = replace(self._session, store=store, events=events, runner=runner, title=title)
        with session.opened(settings, "compare", trains=True, group=self._workers_for(settings)) as (setup, cache):
            check_before_work(setup, cache, trains=True)
            pipeline.run(setup, cache, partial(_steps_to_score, settings))
            result, finished = summarise(session, setup, cache), Finished.of(session.results(setup, cache))
        self._finished[variant].append(replace(finished, record=replace(finished.record, result=result)))
        return result

    def finish(self) -> dict[str, Any]:
        """Writes the report, and returns the `--json` object."""
        self._close_workers()
        return _report(self._session, self._variants[0].runs[0], self._finished, self._target)

    def _store_for(self, settings: Settings) -> Store:
        """Most resources are in no key, so in one store every variant would be handed the first one's results."""
        if not self._resources_vary:
            return self._session.store
        name = digest(settings.resources.model_dump(mode="json"))[:8]
        return open_store(self._session.store.root / "resources" / name, self._session.events.say)

    def _workers_for(self, settings: Settings) -> WorkerGroup:
        resources, demands = wanted = settings.resources, Demands.of(settings.train)
        if self._workers is None or self._workers[0] != wanted:
            self._close_workers()
            self._workers = wanted, WorkerGroup(resources, self._session.events.say, demands)
        return self._workers[1]

    def _close_workers(self) -> None:
        held, self._workers = self._workers, None
        if held:
            held[1].close()


def title_in_comparison(variant: str, settings: Settings) -> str:
    return ", ".join(filter(None, (settings.name, variant, f"seed {settings.seed}")))


def _steps_to_score(settings: Settings, planned: Planned) -> IsDue:
    """Gives short and long runs about as many points, so that FLOPs to a score are as fine for each."""
    steps = planned_steps(planned.plan, settings.train.model_copy(update={"max_steps": None}))
    if settings.plan.method.resamples:
        # A step then takes two batches or more unless every group is mixed.
        steps = ceil(steps / 2)
    every = settings.eval.every or ceil(min(steps, settings.train.max_steps or steps) / _EVALUATIONS)
    return lambda step: step % every == 0
