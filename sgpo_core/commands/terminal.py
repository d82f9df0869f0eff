"""Prints results. Nothing that a user or a model wrote is read as markup."""

import sys
from collections.abc import Iterable
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from sgpo_core.report.tables import Table, result_tables, stages_table
from sgpo_core.text import printable

Shown = Table | str


def plain_console(stderr: bool = False) -> Console:
    # A notebook asks for colour, but cannot redraw a line.
    in_notebook: dict[str, Any] = (
        {"force_jupyter": False, "force_terminal": False} if "ipykernel" in sys.modules else {}
    )
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False, **in_notebook)
    if not console.is_terminal:
        console.width = max(console.width, 140)
    return console


def print_all(shown: Iterable[Shown], console: Console) -> None:
    for each in shown:
        if isinstance(each, Table):
            _print_table(each, console)
        else:
            console.print(Text(printable(each)), soft_wrap=True)


def shown_result(result: dict[str, Any]) -> list[Shown]:
    places = {"Model": result.get("model"), "Report": result.get("report")}
    if not any(places.values()) and "ledger" in result:
        places = {"Artifact": result["stages"][-1]["path"]}
    tables = result_tables(result) or [stages_table(result["stages"])]
    return [*tables, "", *(f"{label}: {place}" for label, place in places.items() if place)]


def _print_table(table: Table, console: Console) -> None:
    shown = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    shown.show_header = any(table.header)
    for name in table.header:
        shown.add_column(Text(name), overflow="fold")
    for row in table.rows:
        shown.add_row(*(Text(printable(str(cell))) for cell in row))
    console.print(Text(f"\n{printable(table.title)}", "bold"))
    console.print(shown)
    if table.note:
        console.print(Text(printable(table.note), "dim"))


class TerminalEvents:
    """For commands that run outside Prefect."""

    def say(self, message: str) -> None:
        plain_console(stderr=True).print(printable(message), style="dim", soft_wrap=True)

    def progress(self, stage: str, done: int, total: int, note: str = "") -> None:
        if note:
            self.say(f"{stage}: {done}/{total} {note}")
