"""Makes one case on this release's internals."""

from sgpo_core.commands.compare import Comparison
from sgpo_core.commands.distill import run_distillation
from sgpo_core.commands.merge import run_merge
from sgpo_core.commands.run import run_command
from sgpo_core.config.load import load_settings
from sgpo_core.report.variants import load_variants
from sgpo_core.stages.dag import Pipeline
from sgpo_core.stages.stage import make
from sgpo_core.store.store import Store


def play(command, settings, store, events):
    if command == "compare":
        with Comparison(load_variants("tiny.toml", settings, "sgpo,grpo", (), 1), Store(store), events) as comparison:
            for name, own in comparison.schedule():
                comparison.run(name, own, events, make)
            return comparison.finish(make)
    pipeline = Pipeline(load_settings("tiny.toml", settings), Store(store), events)
    own = {"distill": run_distillation, "merge": run_merge}
    return own[command](pipeline) if command in own else run_command(pipeline, command)
