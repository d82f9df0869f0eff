"""The commands that run stages: all of them, one of them, or none."""

from pathlib import Path
from shlex import quote
from typing import Any

from sgpo_core.errors import InputError
from sgpo_core.pipeline.dag import Pipeline
from sgpo_core.pipeline.preflight import check_before_work
from sgpo_core.pipeline.run import Executor, Run
from sgpo_core.pipeline.stage import NotMadeYet, Outcome, Stage
from sgpo_core.pipeline.summary import summarise
from sgpo_core.store.upkeep import differences


def run_command(run: Run, command: str, table: Path | None = None) -> dict[str, Any]:
    """`command` is run, profile, plan, train or evaluate."""
    with run.opened(command):
        pipeline = Pipeline(run)
        if table is not None:
            pipeline.plan_from(table)
        else:
            check_before_work(run, command)
            getattr(pipeline, "everything" if command == "run" else command)()
        return summarise(pipeline)


def dry_run(run: Run) -> dict[str, Any]:
    """For a run whose executor is `look_up`."""
    with run.opened(None):
        Pipeline(run).everything()
    return {"stages": [outcome.row() for outcome in run.outcomes.values()]}


def look_up(stage: Stage) -> Outcome:
    """Builds nothing."""
    try:
        found = stage.find()
    except NotMadeYet:
        return Outcome(stage, None, None, cached=False)
    why = [] if found else differences(stage.run.store, stage.manifest)
    return Outcome(stage, stage.key, found, cached=found is not None, why=why)


def only(command: str, recipe: str, execute: Executor) -> Executor:
    """Builds this command's stages, and requires the earlier ones to be cached. Problems are always read."""

    def guarded(stage: Stage) -> Outcome:
        between_epochs = command == "train" and "-epoch" in stage.name
        if command not in ("run", stage.command) and stage.command != "problems" and not between_epochs:
            if (looked := look_up(stage)).found is None:
                why = f" Since it last ran: {'; '.join(looked.why)}." if looked.why else ""
                raise InputError(
                    f"`sgpo {command}` needs {stage.name}, which is not cached. Run `sgpo {stage.command} "
                    f"{quote(recipe)}` with the same --set and --store first, or `sgpo run` for everything.{why}"
                )
        return execute(stage)

    return guarded
