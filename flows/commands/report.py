"""`sgpo report`. It takes a few seconds and trains nothing, so it starts no server."""

from argparse import Namespace
from typing import Any

from sgpo.flows.terminal import TerminalEvents
from sgpo.flows.terminal import show_result as show
from sgpo_core.config.load import load_settings
from sgpo_core.pipeline.commands import only
from sgpo_core.pipeline.dag import Pipeline
from sgpo_core.pipeline.reports import write_report
from sgpo_core.pipeline.run import Run
from sgpo_core.pipeline.stage import Stage
from sgpo_core.pipeline.summary import summarise
from sgpo_core.store.store import Store

__all__ = ["run", "show"]


def run(arguments: Namespace) -> dict[str, Any]:
    settings, events = load_settings(arguments.recipe, arguments.overrides), TerminalEvents()
    store, executor = Store(arguments.store, events.say), only("report", arguments.recipe, Stage.make)
    with Run(settings, store, events, executor).opened("report") as opened:
        pipeline = Pipeline(opened)
        pipeline.everything()
        report = write_report(pipeline)
        return summarise(pipeline) | {"report": report}
