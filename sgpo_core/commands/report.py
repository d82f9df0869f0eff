"""`sgpo report`: write the HTML report of a finished run."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from typing import Any

from sgpo_core.commands.arguments import Output, add_recipe, require_recipe_or_run
from sgpo_core.commands.run import summarise, write_report
from sgpo_core.commands.session import Session, stored_run
from sgpo_core.commands.terminal import shown_result
from sgpo_core.config.settings import Settings
from sgpo_core.config.titles import title_of
from sgpo_core.errors import InputError
from sgpo_core.pipeline import run as pipeline
from sgpo_core.results.report import REPORT_ROLE, report_stage
from sgpo_core.results.runs import Run
from sgpo_core.results.summary import summary_of
from sgpo_core.stages.report import REPORT


def add_arguments(parser: ArgumentParser) -> None:
    add_recipe(parser, or_run=True)


def main(arguments: Namespace) -> Output:
    require_recipe_or_run(arguments)
    session, named = Session.in_terminal(arguments), (arguments.recipe, arguments.overrides)
    if arguments.run:
        result = report_run(session, stored_run(arguments))
    else:
        result = report(replace(session, title=title_of(*named)), session.settings(arguments.overrides))
    return result, shown_result(result)


def report(session: Session, settings: Settings) -> dict[str, Any]:
    with session.opened(settings, "report", only="report", resumable=False) as (setup, cache):
        pipeline.run(setup, cache)
        file = write_report(session, setup, cache)
        return summarise(session, setup, cache) | {"report": file}


def report_run(session: Session, run: Run) -> dict[str, Any]:
    with session.opened(run.settings, "report", resumable=False) as (_, cache):
        results = run.hold(cache.shelf)
        if run.settings.data.eval and not results.before_and_after:
            raise InputError(f"This run has not been scored. Run `sgpo evaluate --run {run.record.id}` first.")
        made, result = cache.get(report_stage(results, results.stages), REPORT_ROLE), summary_of(results)
        model = str(results.model(results.last)) if cache.shelf.find("weights", results.last.identity()) else None
    return result | {"model": model, "report": str(made.path / REPORT), "stages": [*result["stages"], made.row()]}
