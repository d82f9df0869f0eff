"""`sgpo report`. It takes a few seconds and trains nothing, so it starts no server."""

from argparse import Namespace
from typing import Any

from sgpo.flows.terminal import TerminalEvents
from sgpo.flows.terminal import show_result as show
from sgpo_core.commands.run import only, run_command
from sgpo_core.config.load import load_settings
from sgpo_core.stages.dag import Pipeline
from sgpo_core.stages.stage import make
from sgpo_core.store.store import Store

__all__ = ["run", "show"]


def run(arguments: Namespace) -> dict[str, Any]:
    settings, events = load_settings(arguments.recipe, arguments.overrides), TerminalEvents()
    store, executor = Store(arguments.store, events.say), only("report", arguments.recipe, make)
    return run_command(Pipeline(settings, store, events, executor), "report")
