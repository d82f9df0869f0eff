"""The commands that run stages: all of them, one of them, or none."""

from pathlib import Path
from shlex import quote
from typing import Any

from sgpo_core.commands.checks import check_before_work
from sgpo_core.commands.estimate import estimate_if_possible
from sgpo_core.commands.report import report_stage, write_report
from sgpo_core.commands.runs import Run
from sgpo_core.commands.summary import summarise, summary_of
from sgpo_core.errors import InputError
from sgpo_core.stages.dag import Pipeline
from sgpo_core.stages.report import REPORT
from sgpo_core.stages.saved_models import whole_model
from sgpo_core.stages.stage import Executor, Outcome, SomeStage, Stage, look_up
from sgpo_core.stages.workspace import Events

_MOST_NAMED = 6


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


def report_run(run: Run, events: Events) -> dict[str, Any]:
    with run.opened("report", events) as results:
        if run.settings.data.eval and not results.before_and_after:
            raise InputError(f"This run has not been scored. Run `sgpo evaluate --run {run.record.id}` first.")
        report, result = report_stage(run.settings, results.workspace, lambda: results).make(), summary_of(results)
        weights = results.workspace.find("weights", results.last.key)
        model = weights and str(whole_model(results.workspace, weights))
    places = {"model": model, "report": str(report.artifact.path / REPORT)}
    return result | places | {"stages": [*result["stages"], report.row()]}


def only(command: str, recipe: str, execute: Executor, is_deployed: bool = False) -> Executor:
    """Builds this command's stages, and requires the earlier ones to be cached."""

    def advice(stage: Stage) -> str:
        first = stage.commands[0]
        if is_deployed:
            return (
                f"Run the deployment sgpo/{first} with the same parameters first, or sgpo/full-pipeline for everything."
            )
        return (
            f"Run `sgpo {first} {quote(recipe)}` with the same --set and --store first, or `sgpo run` for everything."
        )

    def guarded(stage: SomeStage) -> Outcome[SomeStage]:
        builds = not stage.commands or command in ("run", "distill", "merge", *stage.commands)
        if not builds and (looked := look_up(stage)).found is None:
            settings = stage.workspace.changed_settings(stage.kind)
            why = f" The nearest finished run differs in {'; '.join(settings[:_MOST_NAMED])}." if settings else ""
            why = why or (f" Since it last ran: {'; '.join(looked.why)}." if looked.why else "")
            asked = f"sgpo/{command}" if is_deployed else f"`sgpo {command}`"
            raise InputError(f"{asked} needs {stage.name}, which is not cached. {advice(stage)}{why}")
        return execute(stage)

    return guarded
