"""Makes one case on this release's internals."""

from sgpo_core.config.load import load_settings
from sgpo_core.pipeline.commands import run_command
from sgpo_core.pipeline.comparison import Comparison
from sgpo_core.pipeline.distillation import run_distillation
from sgpo_core.pipeline.run import Run
from sgpo_core.pipeline.stage import Stage
from sgpo_core.report.variants import load_variants
from sgpo_core.store.store import Store


def play(command, settings, store, events):
    if command == "compare":
        with Comparison(load_variants("tiny.toml", settings, "sgpo,grpo", (), 1), Store(store), events) as comparison:
            for name, own in comparison.schedule():
                comparison.run(name, own, events, Stage.make)
            return comparison.finish(Stage.make)
    run = Run(load_settings("tiny.toml", settings), Store(store), events, Stage.make)
    return run_distillation(run) if command == "distill" else run_command(run, command)
