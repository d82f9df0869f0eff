"""The flow that compares strategies, seeds and settings. Each of its runs is a subflow."""

from functools import partial
from pathlib import Path
from typing import Any

from prefect import flow

from sgpo.flows.parameters import sgpo_flow
from sgpo.tasks.attempts import attempt
from sgpo.tasks.cancelling import cancellable
from sgpo.tasks.labels import label
from sgpo.tasks.publishing import publish, summary
from sgpo.tasks.relay import Relay
from sgpo.tasks.stages import TaskRunner, in_tasks
from sgpo_core.commands.compare import Comparison, compare_runs, title_in_comparison
from sgpo_core.commands.session import Session
from sgpo_core.config.settings import Settings
from sgpo_core.report.comparison import comparison_tables
from sgpo_core.report.variants import Variant, load_variants


@sgpo_flow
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
    """Run several strategies, seeds or settings on shared profiles, and compare their scores and costs."""
    session = in_tasks(Path(store), Relay(), recipe)
    if runs:
        result = compare_runs(session, runs, target)
    else:
        result = _train_and_compare(
            session, load_variants(recipe, overrides or (), strategies, sweeps or (), seeds), target
        )
    publish("comparison", "The variants side by side", *comparison_tables(result))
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
    @flow(name="sgpo-compared", persist_result=False)
    @partial(cancellable, within_ours=True)
    def run(variant: str, seed: int) -> None:
        label(title_in_comparison(variant, settings), "compare", settings.plan.name)
        with attempt(), Relay() as relay:
            result = comparison.run(variant, settings, relay, TaskRunner(relay, settings.plan))
            relay.finish(result)
        summary(result)

    run(name, settings.seed)
