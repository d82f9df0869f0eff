"""`sgpo export`."""

from argparse import Namespace
from typing import Any

from rich.console import Console

from sgpo.flows.terminal import TerminalEvents
from sgpo_core.commands.export import export
from sgpo_core.commands.run import only
from sgpo_core.config.load import load_settings
from sgpo_core.stages.dag import Pipeline
from sgpo_core.stages.stage import make
from sgpo_core.store.store import Store
from sgpo_core.text import printable


def run(arguments: Namespace) -> dict[str, Any]:
    settings, events = load_settings(arguments.recipe, arguments.overrides), TerminalEvents()
    cached = Pipeline(settings, Store(arguments.store, events.say), events, only("export", arguments.recipe, make))
    return export(cached, arguments.what, arguments.to)


def show(result: dict[str, Any], console: Console) -> None:
    console.print(f"Wrote the {result['what']} to {printable(result['path'])}", soft_wrap=True)
