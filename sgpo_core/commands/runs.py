"""`sgpo runs`: list the runs in the store, with their scores."""

import time
from argparse import ArgumentParser, Namespace
from itertools import groupby
from typing import Any

from sgpo_core.commands.arguments import Output
from sgpo_core.commands.session import Session
from sgpo_core.report.tables import Table
from sgpo_core.results.runs import all_runs


def add_arguments(parser: ArgumentParser) -> None:
    """It has only the common ones."""


def main(arguments: Namespace) -> Output:
    rows = [run.row() for run in all_runs(Session.in_terminal(arguments).store, listed=True)]
    shown = [(row["id"], row["title"], _date(row["started"]), row["state"], _scores(row)) for row in rows]
    return {"runs": rows}, [Table("Runs", ("id", "name", "started", "state", "base → final"), shown)]


def _date(started: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(started))


def _scores(run: dict[str, Any]) -> str:
    by_benchmark = groupby(sorted(run["scores"], key=lambda own: own["benchmark"]), lambda own: own["benchmark"])
    return "; ".join(f"{name} " + " → ".join(f"{score['avg']:.3f}" for score in own) for name, own in by_benchmark)
