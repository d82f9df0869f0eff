"""`sgpo merge`: merge a tuned model with its origin, as far as it keeps reasoning."""

from argparse import ArgumentParser, Namespace
from typing import Any

from sgpo_core.commands.arguments import Launch, add_recipe, launch
from sgpo_core.commands.checks import check_before_work
from sgpo_core.commands.session import Session
from sgpo_core.config.load import given
from sgpo_core.config.settings import Settings
from sgpo_core.pipeline import merge as pipeline


def add_arguments(parser: ArgumentParser) -> None:
    add_recipe(parser)
    parser.add_argument("--tuned", metavar="MODEL", help="a folder, a run or a hub name (merge.tuned)")
    parser.add_argument("--alpha", type=float, help="the share of the change to keep, with no search (merge.alpha)")


def main(arguments: Namespace) -> Launch:
    arguments.overrides += given({"merge.tuned": arguments.tuned, "merge.alpha": arguments.alpha})
    return launch(arguments, "merge")


def merge(session: Session, settings: Settings) -> dict[str, Any]:
    with session.opened(settings, "merge") as (setup, cache):
        check_before_work(setup, cache, trains=not settings.merge.tuned)
        merged, results = pipeline.merge(setup, cache), session.results(setup, cache)
        return {
            "stages": [stage.row() for stage in results.stages],
            "merge": results.of("merge", "merged")[0].facts,
            "scores": [evaluation.score for evaluation in results.evaluations],
            "model": merged.folder(cache.shelf),
        }
