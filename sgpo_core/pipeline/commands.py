"""The commands that run stages: all of them, one of them, or none."""

from pathlib import Path
from shlex import quote
from typing import Any

from sgpo_core.errors import InputError
from sgpo_core.pipeline.dag import Pipeline
from sgpo_core.pipeline.estimating import estimate_if_possible
from sgpo_core.pipeline.preflight import check_before_work
from sgpo_core.pipeline.reports import write_report
from sgpo_core.pipeline.run import Executor, Run
from sgpo_core.pipeline.stage import Outcome, Stage, look_up
from sgpo_core.pipeline.summary import summarise


def run_command(run: Run, command: str, table: Path | None = None) -> dict[str, Any]:
    """`command` is run, profile, plan, train or evaluate."""
    with run.opened(command):
        pipeline = Pipeline(run)
        if table is not None:
            pipeline.plan_from(table)
        else:
            check_before_work(run, command)
            getattr(pipeline, {"run": "everything", "train": "final"}.get(command, command))()
        report = {"report": write_report(pipeline)} if command == "run" else {}
        return summarise(pipeline) | report


def dry_run(run: Run) -> dict[str, Any]:
    """For a run whose executor is `look_up`."""
    with run.opened(None):
        pipeline = Pipeline(run)
        pipeline.everything()
        write_report(pipeline)
    return {"stages": [outcome.row() for outcome in run.outcomes.values()], "estimate": estimate_if_possible(run)}


def only(command: str, recipe: str, execute: Executor) -> Executor:
    """Builds this command's stages, and requires the earlier ones to be cached. Problems are always read."""

    def guarded(stage: Stage) -> Outcome:
        between_epochs = command == "train" and "-epoch" in stage.name
        warm_start = command == "profile" and stage.name == "train-sft-before"
        builds = command in ("run", stage.command) or stage.command == "problems" or between_epochs or warm_start
        if not builds and (looked := look_up(stage)).found is None:
            why = f" Since it last ran: {'; '.join(looked.why)}." if looked.why else ""
            raise InputError(
                f"`sgpo {command}` needs {stage.name}, which is not cached. Run `sgpo {stage.command} "
                f"{quote(recipe)}` with the same --set and --store first, or `sgpo run` for everything.{why}"
            )
        return execute(stage)

    return guarded
