"""`sgpo compare`."""

from argparse import Namespace
from typing import Any

from rich.console import Console

from sgpo.flows.launch import run_flow
from sgpo.flows.terminal import print_table
from sgpo_core.report.comparison import comparison_tables
from sgpo_core.report.variants import check_target, load_variants
from sgpo_core.text import printable


def run(arguments: Namespace) -> dict[str, Any]:
    # Bad settings fail here, before a server starts or Prefect saves them.
    check_target(arguments.target)
    load_variants(arguments.recipe, arguments.overrides, arguments.strategies, arguments.sweep, arguments.seeds)
    parameters = {name: getattr(arguments, name) for name in ("recipe", "strategies", "seeds", "target", "overrides")}
    return run_flow("compare", "compare", sweeps=arguments.sweep, store=str(arguments.store), **parameters)


def show(result: dict[str, Any], console: Console) -> None:
    for table in comparison_tables(result):
        print_table(table, console)
    console.print(f"\nReport: {printable(result['report'])}", soft_wrap=True)
