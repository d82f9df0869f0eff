"""The commands that run stages: all of them, one of them, or none."""

from pathlib import Path
from shlex import quote
from typing import Any

from sgpo_core.commands.checks import check_before_work
from sgpo_core.commands.estimate import estimate_if_possible
from sgpo_core.commands.report import write_report
from sgpo_core.commands.summary import summarise
from sgpo_core.errors import InputError
from sgpo_core.stages.dag import Pipeline
from sgpo_core.stages.stage import Executor, Outcome, SomeStage, look_up


def run_command(pipeline: Pipeline, command: str, table: str | Path | None = None) -> dict[str, Any]:
    """`command` is run, profile, plan, train, evaluate or report."""
    whole = command in ("run", "report")
    with pipeline.workspace.opened(command):
        if table:
            pipeline.plan_from(Path(table))
        else:
            if command != "report":
                check_before_work(pipeline, trains=command in ("run", "train"))
            getattr(pipeline, "everything" if whole else "final" if command == "train" else command)()
        report = {"report": write_report(pipeline)} if whole else {}
        return summarise(pipeline) | report


def dry_run(pipeline: Pipeline) -> dict[str, Any]:
    """For a pipeline whose executor is `look_up`."""
    with pipeline.workspace.opened(None):
        pipeline.everything()
        write_report(pipeline)
    stages = [outcome.row() for outcome in pipeline.outcomes.values()]
    return {"stages": stages, "estimate": estimate_if_possible(pipeline)}


def only(command: str, recipe: str, execute: Executor) -> Executor:
    """Builds this command's stages, and requires the earlier ones to be cached."""

    def guarded(stage: SomeStage) -> Outcome[SomeStage]:
        builds = not stage.commands or command in ("run", "distill", "merge", *stage.commands)
        if not builds and (looked := look_up(stage)).found is None:
            why = f" Since it last ran: {'; '.join(looked.why)}." if looked.why else ""
            raise InputError(
                f"`sgpo {command}` needs {stage.name}, which is not cached. Run `sgpo {stage.commands[0]} "
                f"{quote(recipe)}` with the same --set and --store first, or `sgpo run` for everything.{why}"
            )
        return execute(stage)

    return guarded
