"""`sgpo run`, `profile`, `plan`, `train` and `evaluate`."""

from argparse import Namespace
from typing import Any

from sgpo.flows.launch import run_flow
from sgpo.flows.terminal import TerminalEvents
from sgpo.flows.terminal import show_result as show
from sgpo_core.config.load import load_settings

__all__ = ["run", "show"]


def run(arguments: Namespace) -> dict[str, Any]:
    # Bad settings fail here, before a server starts or Prefect saves them.
    settings = load_settings(arguments.recipe, arguments.overrides)
    table = getattr(arguments, "table", None)
    if getattr(arguments, "dry_run", False) or table:
        from pathlib import Path

        from sgpo_core.pipeline.commands import dry_run, look_up, run_command
        from sgpo_core.pipeline.run import Run
        from sgpo_core.pipeline.stage import Stage
        from sgpo_core.store.store import Store

        events = TerminalEvents()
        store = Store(arguments.store, events.say)
        if not table:
            return dry_run(Run(settings, store, events, look_up))
        # One stage that takes a second does not need a server.
        planning = Run(settings, store, events, Stage.make)
        result = run_command(planning, "plan", Path(table))
        for size in planning.outcomes["plan"].facts.get("empty_buckets", ()):
            events.say(f"The G = {size} bucket is empty, so that phase is skipped.")
        return result
    name = "full_pipeline" if arguments.command == "run" else arguments.command
    return run_flow(
        "pipeline", name, recipe=arguments.recipe, store=str(arguments.store), overrides=arguments.overrides
    )
