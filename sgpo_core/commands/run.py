"""`sgpo run`: profile, plan, train and evaluate, reusing what is cached."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, get_args

from sgpo_core.commands.arguments import Launch, Output, add_recipe
from sgpo_core.commands.checks import check_before_work
from sgpo_core.commands.estimate import estimate_if_possible
from sgpo_core.commands.session import Session
from sgpo_core.commands.terminal import shown_result
from sgpo_core.config.load import load_settings
from sgpo_core.config.settings import Settings
from sgpo_core.config.titles import title_of
from sgpo_core.errors import DownloadError, InputError
from sgpo_core.estimate.display import estimate_tables
from sgpo_core.pipeline import run as pipeline
from sgpo_core.pipeline.setup import Setup
from sgpo_core.pipeline.unkeyed import unkeyed_files
from sgpo_core.report.tables import WARNINGS, Table
from sgpo_core.results.named_runs import settings_of, with_runs_found
from sgpo_core.results.report import REPORT_ROLE, report_stage
from sgpo_core.results.runs import find_run
from sgpo_core.results.summary import summary_of
from sgpo_core.stages.cache import Cache
from sgpo_core.stages.log import Silent
from sgpo_core.stages.report import REPORT
from sgpo_core.store.records import Part, read_records


def add_arguments(parser: ArgumentParser) -> None:
    add_recipe(parser)
    parser.add_argument("--dry-run", action="store_true", help="list the stages and whether each is cached")
    parser.add_argument("--redo", metavar="STAGE", help="make this stage again, and what follows from it")
    parser.add_argument(
        "--from", dest="from_run", metavar="RUN", help="go on from this run's weights, optimizer state and settings"
    )


def main(arguments: Namespace) -> Output | Launch:
    session, overrides = Session.in_terminal(arguments), arguments.overrides
    if arguments.from_run:
        title, settings = going_on(arguments.from_run, overrides, session)
    else:
        title, settings = title_of(arguments.recipe, overrides), session.settings(overrides)
    if not arguments.dry_run:
        flow = Launch("full-pipeline", {"redo": arguments.redo, "from_run": arguments.from_run})
        repeat = partial(_repeat, replace(session, title=title), settings)
        return flow if arguments.redo else replace(flow, if_cached=repeat)
    result = dry_run(session, settings, arguments.redo)
    return result, [*shown_result(result), *(estimate_tables(result["estimate"])[:1] if result["estimate"] else ())]


def going_on(wanted: str, overrides: Sequence[str], session: Session) -> tuple[str, Settings]:
    """The title and the settings of a run that continues this one. Without a recipe, it has that run's settings."""
    earlier = find_run(session.store, wanted)
    changes = [f"continues={earlier.record.id}", *overrides]
    if session.recipe:
        title = title_of(session.recipe, [f"continues={earlier.title}", *overrides])
        return title, session.settings(changes)
    inherited = settings_of(earlier, ["name=none"])
    title = title_of(None, overrides, origin=(earlier.title, inherited))
    return title, with_runs_found(load_settings(inherited, changes), session.store)


def run(session: Session, settings: Settings, redo: str | None = None) -> dict[str, Any]:
    _require_stage(session, settings, redo)
    with session.opened(settings, "run", trains=True, redo=redo) as (setup, cache):
        check_before_work(setup, cache, trains=True)
        return _run_stages(session, setup, cache)


def dry_run(session: Session, settings: Settings, redo: str | None = None) -> dict[str, Any]:
    _require_stage(session, settings, redo)
    with session.looking(settings, redo) as (setup, cache):
        pipeline.run(setup, cache)
        write_report(session, setup, cache)
        stages, estimate = [own.row() for own in cache.made.values()], estimate_if_possible(setup, cache)
        return {"stages": stages, "estimate": estimate, "unkeyed_files": unkeyed_files(setup, cache)}


def summarise(session: Session, setup: Setup, cache: Cache) -> dict[str, Any]:
    results = session.results(setup, cache)
    summary = summary_of(results)
    for why in filter(None, map(summary.get, WARNINGS)):
        session.events.say(why)
    return summary | ({"model": str(results.model(results.last))} if results.phases else {})


def write_report(session: Session, setup: Setup, cache: Cache) -> str | None:
    """Returns the file, which a dry run may not find."""

    def estimate() -> Sequence[Table]:
        return estimate_tables(found) if (found := estimate_if_possible(setup, cache)) else ()

    made = cache.get(report_stage(session.results(setup, cache), list(cache.made.values()), estimate), REPORT_ROLE)
    return str(made.path / REPORT) if made.found else None


def _repeat(session: Session, settings: Settings) -> dict[str, Any] | None:
    """The result of a finished run with these settings, if all its stages are still cached."""
    values = settings.model_dump(mode="json")
    if not any(own.finished and own.settings == values for own in read_records(session.store)[0]):
        return None
    try:
        with replace(session, events=Silent()).looking(settings) as (setup, cache):
            pipeline.run(setup, cache)
            write_report(session, setup, cache)
    except DownloadError:
        return None  # The flow tries again.
    if not all(own.cached for own in cache.made.values()):
        return None
    with session.opened(settings, "run", trains=True) as (setup, cache):
        return _run_stages(session, setup, cache)


def _run_stages(session: Session, setup: Setup, cache: Cache) -> dict[str, Any]:
    pipeline.run(setup, cache)
    report = write_report(session, setup, cache)
    return summarise(session, setup, cache) | {"report": report}


def _require_stage(session: Session, settings: Settings, redo: str | None) -> None:
    if redo is None:
        return
    with replace(session, events=Silent()).looking(settings) as (setup, cache):
        pipeline.run(setup, cache)
    parts = [part for part in get_args(Part) if part in {"report", *(own.role.part for own in cache.made.values())}]
    if redo not in (*parts, *cache.made):
        raise InputError(
            f"This run has no stage {redo!r} to redo. Give one of {', '.join(parts)}, or a name that --dry-run lists."
        )
