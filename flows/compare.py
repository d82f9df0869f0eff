"""The flow that compares strategies, seeds and settings. Each of its runs is a subflow."""

from functools import partial
from pathlib import Path
from typing import Any

from prefect import flow

from sgpo.tasks.cancelling import cancellable
from sgpo.tasks.labels import label
from sgpo.tasks.publishing import publish, summary
from sgpo.tasks.relay import Relay
from sgpo.tasks.stages import TaskExecutor, retried_files
from sgpo_core.commands.compare import Comparison
from sgpo_core.commands.comparison import compare_runs
from sgpo_core.config.settings import Settings
from sgpo_core.report.comparison import comparison_tables
from sgpo_core.report.variants import Variant, load_variants
from sgpo_core.store.store import Store


@flow(name="sgpo", persist_result=False)
@cancellable
def compare(
    recipe: str = "demo",
    strategies: str | None = None,
    seeds: int = 1,
    sweeps: list[str] | None = None,
    target: float | None = None,
    store: str = "artifacts",
    overrides: list[str] | None = None,
    runs: list[str] | None = None,
) -> dict[str, Any]:
    """Run several strategies, seeds or settings on shared profiles, and compare their scores and costs.

    Args:
        recipe: A built-in recipe's name, or a TOML file.
        strategies: Values of plan.strategy, such as dapo,sgpo. The first is the baseline.
        seeds: How many seeds each variant runs with.
        sweeps: Settings to vary, each as KEY=A,B.
        target: The avg@k whose cost is reported. Unset: the baseline's final score.
        store: The folder of the artifacts.
        overrides: Settings for all variants, each as KEY=VALUE.
        runs: Finished runs' names or ids, to compare in place of a recipe's variants. Nothing is then trained.
    """
    relay = Relay()
    if runs:
        label(f"compare: {', '.join(runs)}", "compare")
        result = compare_runs(Store(Path(store), relay.say), runs, target, relay, TaskExecutor())
    else:
        variants = load_variants(recipe, overrides or (), strategies, sweeps or (), seeds)
        label(f"compare: {Path(recipe).stem}, {', '.join(variant.name for variant in variants)}"[:150], "compare")
        result = _train_and_compare(variants, store, relay, target)
    publish("comparison", "The variants' scores and costs, side by side.", *comparison_tables(result))
    return result


def _train_and_compare(variants: list[Variant], store: str, relay: Relay, target: float | None) -> dict[str, Any]:
    with Comparison(variants, Store(Path(store), relay.say), relay, target, retried_files(relay)) as comparison:
        schedule = comparison.schedule()
        for number, (variant, settings) in enumerate(schedule, 1):
            relay.say(f"Run {number} of {len(schedule)}: {variant}, seed {settings.seed}")
            _run_as_subflow(comparison, variant, settings)
        return comparison.finish(TaskExecutor())


def _run_as_subflow(comparison: Comparison, name: str, settings: Settings) -> None:
    # A closure, since Prefect would copy the comparison into its database if it were a parameter.
    @flow(name="sgpo-compared", flow_run_name="{variant}, seed {seed}", persist_result=False)
    @partial(cancellable, within_ours=True)
    def run(variant: str, seed: int) -> None:
        with Relay() as relay:
            result = comparison.run(variant, settings, relay, TaskExecutor())
            relay.finish(result)
        summary(result)

    run(name, settings.seed)
