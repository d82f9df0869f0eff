"""The flow that compares strategies, seeds and settings. Each of its runs is a subflow."""

from functools import partial
from pathlib import Path
from typing import Any

from prefect import flow

from sgpo.tasks.cancelling import cancellable
from sgpo.tasks.labels import label, scrub_secrets
from sgpo.tasks.publishing import publish, summary
from sgpo.tasks.relay import Relay
from sgpo.tasks.stages import TaskRunner, in_tasks
from sgpo_core.commands.compare import Comparison, compare_runs
from sgpo_core.commands.session import Session
from sgpo_core.config.settings import Settings
from sgpo_core.report.comparison import comparison_tables
from sgpo_core.report.variants import Variant, load_variants


@flow(name="sgpo", persist_result=False)
@cancellable
def compare(
    recipe: str | None = None,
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
        recipe: A built-in recipe's name, or a TOML file. Unset: the demo, unless the training data is yours.
        strategies: Values of plan.strategy, such as dapo,sgpo. The first is the baseline.
        seeds: How many seeds each variant runs with.
        sweeps: Settings to vary, each as KEY=A,B.
        target: The avg@k whose cost is reported. Unset: the baseline's final score.
        store: The folder of the artifacts.
        overrides: Settings for all variants, each as KEY=VALUE.
        runs: Finished runs' names or ids, to compare in place of a recipe's variants. Nothing is then trained.
    """
    scrub_secrets()
    session = in_tasks(Path(store), relay := Relay(), TaskRunner(relay), "", recipe)
    if runs:
        label(f"compare: {', '.join(runs)}", "compare")
        result = compare_runs(session, runs, target)
    else:
        variants = load_variants(recipe, overrides or (), strategies, sweeps or (), seeds)
        label(
            f"compare: {Path(recipe or 'defaults').stem}, {', '.join(variant.name for variant in variants)}"[:150],
            "compare",
        )
        result = _train_and_compare(session, variants, target)
    publish("comparison", "The variants' scores and costs, side by side.", *comparison_tables(result))
    return result


def _train_and_compare(session: Session, variants: list[Variant], target: float | None) -> dict[str, Any]:
    with Comparison(session, variants, target) as comparison:
        schedule = comparison.schedule()
        for number, (variant, settings) in enumerate(schedule, 1):
            session.events.say(f"Run {number} of {len(schedule)}: {variant}, seed {settings.seed}")
            _run_as_subflow(comparison, variant, settings)
        return comparison.finish()


def _run_as_subflow(comparison: Comparison, name: str, settings: Settings) -> None:
    # A closure, since Prefect would copy the comparison into its database if it were a parameter.
    @flow(name="sgpo-compared", flow_run_name="{variant}, seed {seed}", persist_result=False)
    @partial(cancellable, within_ours=True)
    def run(variant: str, seed: int) -> None:
        with Relay() as relay:
            result = comparison.run(variant, settings, relay, TaskRunner(relay, settings.plan.threshold))
            relay.finish(result)
        summary(result)

    run(name, settings.seed)
