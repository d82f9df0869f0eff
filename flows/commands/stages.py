"""`sgpo run`, `profile`, `plan`, `train`, `evaluate` and `distill`."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from rich.console import Console

from sgpo.flows.launch import run_flow
from sgpo.flows.terminal import TerminalEvents, print_table, show_result
from sgpo_core.config.load import load_settings
from sgpo_core.config.settings import Settings

# The pipeline is imported late, so that a flow's server starts while the imports run.


def run(arguments: Namespace) -> dict[str, Any]:
    if getattr(arguments, "student", None):
        arguments.overrides.append(f"distill.student={arguments.student}")
    # Bad settings fail here, before a server starts or Prefect saves them.
    settings = load_settings(arguments.recipe, arguments.overrides)
    table = getattr(arguments, "table", None)
    if table or getattr(arguments, "dry_run", False):
        return _without_a_flow(settings, arguments.store, table)
    name = "full_pipeline" if arguments.command == "run" else arguments.command
    parameters = {"recipe": arguments.recipe, "store": str(arguments.store), "overrides": arguments.overrides}
    return run_flow("pipeline", name, **parameters)


def show(result: dict[str, Any], console: Console) -> None:
    show_result(result, console)
    if result.get("estimate"):
        from sgpo_core.commands.estimate import estimate_tables

        print_table(estimate_tables(result["estimate"])[0], console)


def _without_a_flow(settings: Settings, folder: Path, table: str | None) -> dict[str, Any]:
    """A dry run or a plan from a table takes a second, which is not worth a server."""
    from sgpo_core.commands.run import dry_run, run_command
    from sgpo_core.stages.dag import Pipeline
    from sgpo_core.stages.stage import look_up
    from sgpo_core.store.store import Store

    events = TerminalEvents()
    store = Store(folder, events.say)
    if table is None:
        return dry_run(Pipeline(settings, store, events, look_up))
    return run_command(Pipeline(settings, store, events), "plan", Path(table))
