"""`sgpo doctor`."""

from argparse import Namespace
from typing import Any

from rich.console import Console

from sgpo.flows.terminal import TerminalEvents, print_table
from sgpo_core.commands.doctor import examine
from sgpo_core.config.load import load_settings
from sgpo_core.report.tables import Table
from sgpo_core.store.store import Store


def run(arguments: Namespace) -> dict[str, Any]:
    settings = load_settings(arguments.recipe, arguments.overrides)
    checks = list(examine(settings, Store(arguments.store), TerminalEvents(), arguments.smoke))
    return {"ok": all(check["ok"] for check in checks), "checks": checks}


def show(result: dict[str, Any], console: Console) -> None:
    rows = [(check["check"], "ok" if check["ok"] else "FAILED", check["detail"]) for check in result["checks"]]
    print_table(Table("Checks", ("check", "", "detail"), rows), console)
