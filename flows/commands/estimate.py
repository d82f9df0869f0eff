"""`sgpo estimate`: what a recipe will cost, and how to lay it out."""

from argparse import Namespace
from typing import Any

from rich.console import Console

from sgpo.flows.terminal import print_table
from sgpo_core.commands.estimate import estimate_tables, full_estimate
from sgpo_core.config.load import load_settings
from sgpo_core.cost.display import recommendation
from sgpo_core.store.store import Store


def run(arguments: Namespace) -> dict[str, Any]:
    settings = load_settings(arguments.recipe, arguments.overrides)
    return full_estimate(settings, Store(arguments.store), arguments.cluster, arguments.gpus, arguments.nodes)


def show(result: dict[str, Any], console: Console) -> None:
    for table in estimate_tables(result):
        print_table(table, console)
    console.print()
    for line in recommendation(result):
        console.print(line, soft_wrap=True)
