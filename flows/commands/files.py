"""`sgpo data` and `sgpo grade`, which start from the plain defaults instead of a recipe."""

from argparse import Namespace
from typing import Any

from rich.console import Console

from sgpo.flows.commands import data, grade
from sgpo_core.config.load import load_settings
from sgpo_core.rewards.grader import Grader
from sgpo_core.rewards.verifier import Verifier


def run(arguments: Namespace) -> dict[str, Any]:
    settings = load_settings(None, arguments.overrides)
    if arguments.command == "grade":
        return grade.grade_file(arguments.file, settings.reward)
    with Grader(Verifier.find(settings.reward)) as grader:
        return data.inspect(arguments.file, settings.data, settings.prompt, grader.accepts_golds, grader.equal_golds)


def show(result: dict[str, Any], console: Console) -> None:
    (grade if "verdicts" in result else data).show(result, console)
