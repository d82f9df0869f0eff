"""The flows. Each is also a deployment, and a function that returns the command's `--json` object."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from prefect import flow

from sgpo.tasks import publishing
from sgpo.tasks.cancelling import cancellable
from sgpo.tasks.labels import label, scrub_secrets
from sgpo.tasks.relay import Relay
from sgpo.tasks.stages import TaskRunner, in_tasks
from sgpo_core.commands import distill as distilling
from sgpo_core.commands import evaluate as evaluating
from sgpo_core.commands import merge as merging
from sgpo_core.commands import plan as planning
from sgpo_core.commands import profile as profiling
from sgpo_core.commands import run as running
from sgpo_core.commands import train as training
from sgpo_core.commands.arguments import as_overrides
from sgpo_core.commands.session import Session
from sgpo_core.config.load import load_settings
from sgpo_core.config.settings import Settings
from sgpo_core.config.titles import title_of
from sgpo_core.errors import InputError
from sgpo_core.results.runs import find_run
from sgpo_core.store.migrations import open_store

# Prefect addresses a deployment as FLOW/DEPLOYMENT, so all of these share the flow name.
_sgpo_flow = flow(name="sgpo", persist_result=False)
_Work = Callable[[Session, Settings], dict[str, Any]]


@_sgpo_flow
@cancellable
def full_pipeline(
    recipe: str | None = None,
    model: str | None = None,
    train_data: str | None = None,
    alpha: float | None = None,
    store: str = "artifacts",
    overrides: list[str] | None = None,
    name: str | None = None,
    redo: str | None = None,
) -> dict[str, Any]:
    """Profile, plan, train and evaluate, reusing every stage that is cached.

    Args:
        recipe: A built-in recipe's name, or a TOML file. Unset: the demo, unless the training data is yours.
        model: A model's folder or hub name, instead of the recipe's.
        train_data: A problem file or data set, instead of the recipe's.
        alpha: The share of the unsolved problems that joins every phase.
        store: The folder of the artifacts.
        overrides: Any other settings, each as KEY=VALUE.
        name: What to call this run. Unset: the recipe's name, with what differs from it.
        redo: A stage to make again, with what follows from it: profile, plan, train, evaluate, or a stage's name.
    """
    own = _overrides(overrides, model, train_data, alpha, name)
    return _run("full-pipeline", recipe, store, own, partial(running.run, redo=redo))


@_sgpo_flow
@cancellable
def profile(
    recipe: str | None = None,
    model: str | None = None,
    train_data: str | None = None,
    store: str = "artifacts",
    overrides: list[str] | None = None,
) -> dict[str, Any]:
    """Sample every problem with the base model, and write the difficulty table."""
    return _run("profile", recipe, store, _overrides(overrides, model, train_data), profiling.profile)


@_sgpo_flow
@cancellable
def plan(
    recipe: str | None = None,
    model: str | None = None,
    train_data: str | None = None,
    alpha: float | None = None,
    store: str = "artifacts",
    overrides: list[str] | None = None,
    table: str | None = None,
) -> dict[str, Any]:
    """Plan from the cached profile, or from a Parquet `table` with problem_id, successes and samples."""
    own = _overrides(overrides, model, train_data, alpha)
    return _run("plan", recipe, store, own, partial(planning.plan, table=table))


@_sgpo_flow
@cancellable
def train(
    recipe: str | None = None,
    model: str | None = None,
    train_data: str | None = None,
    alpha: float | None = None,
    store: str = "artifacts",
    overrides: list[str] | None = None,
    name: str | None = None,
) -> dict[str, Any]:
    """Train on the cached plan, phase by phase."""
    return _run("train", recipe, store, _overrides(overrides, model, train_data, alpha, name), training.train)


@_sgpo_flow
@cancellable
def evaluate(
    recipe: str | None = None,
    model: str | None = None,
    train_data: str | None = None,
    alpha: float | None = None,
    store: str = "artifacts",
    overrides: list[str] | None = None,
    run: str | None = None,
    untrained: bool = False,
) -> dict[str, Any]:
    """Score the base model and the cached final model on every benchmark.

    Args:
        run: A finished run's name or id, in place of the recipe.
        untrained: Score only `model`, as it is, with no profile and no training.
    """
    own = _overrides(overrides, model, train_data, alpha)
    if run and untrained:
        raise InputError("Give either a run or an untrained model.")
    if run:
        found = find_run(open_store(Path(store)), run)
        settings = load_settings(found.settings, own)
        return _in_flow("evaluate", recipe, settings, found.title, store, partial(evaluating.evaluate_run, run=found))
    return _run("evaluate", recipe, store, own, evaluating.evaluate_model if untrained else evaluating.evaluate)


@_sgpo_flow
@cancellable
def distill(
    recipe: str | None = None,
    model: str | None = None,
    train_data: str | None = None,
    student: str | None = None,
    store: str = "artifacts",
    overrides: list[str] | None = None,
) -> dict[str, Any]:
    """Train `model` unless that is cached, teach `student` its shortest right answers, and score both."""
    own = _overrides(overrides, model, train_data) + as_overrides({"distill.student": student})
    return _run("distill", recipe, store, own, distilling.distill)


@_sgpo_flow
@cancellable
def merge(
    recipe: str | None = None,
    model: str | None = None,
    train_data: str | None = None,
    tuned: str | None = None,
    store: str = "artifacts",
    overrides: list[str] | None = None,
) -> dict[str, Any]:
    """Merge `tuned`, or else the recipe's final model, with what it was tuned from, and score all three."""
    own = _overrides(overrides, model, train_data) + as_overrides({"merge.tuned": tuned})
    return _run("merge", recipe, store, own, merging.merge)


def _overrides(
    overrides: list[str] | None,
    model: str | None,
    train_data: str | None,
    alpha: float | None = None,
    name: str | None = None,
) -> list[str]:
    """Prefect takes no dotted parameter names, so the settings that change most often are parameters of their own."""
    scrub_secrets()
    named = {"model": model, "data.train": train_data, "plan.alpha": alpha, "name": name}
    return [*(overrides or ()), *as_overrides(named)]


def _run(deployment: str, recipe: str | None, store: str, overrides: list[str], work: _Work) -> dict[str, Any]:
    return _in_flow(deployment, recipe, load_settings(recipe, overrides), title_of(recipe, overrides), store, work)


def _in_flow(
    deployment: str, recipe: str | None, settings: Settings, title: str, store: str, work: _Work
) -> dict[str, Any]:
    label(title if deployment == "full-pipeline" else f"{deployment}: {title}", deployment, settings.plan.name)
    with Relay() as relay:
        session = in_tasks(Path(store), relay, TaskRunner(relay, settings.plan.threshold), title, recipe)
        result = work(session, settings)
        relay.finish(result)
    publishing.summary(result)
    return result
