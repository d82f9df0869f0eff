"""The flows. Each is also a deployment, and a function that returns the command's `--json` object."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from prefect import flow

from sgpo.tasks import publishing
from sgpo.tasks.cancelling import cancellable
from sgpo.tasks.labels import is_deployed, label
from sgpo.tasks.relay import Relay
from sgpo.tasks.stages import TaskExecutor, retried_files
from sgpo_core.commands.distill import run_distillation
from sgpo_core.commands.evaluate import evaluate_model, evaluate_run
from sgpo_core.commands.merge import run_merge
from sgpo_core.commands.run import only, run_command
from sgpo_core.commands.runs import find_run
from sgpo_core.config.load import load_settings
from sgpo_core.config.settings import Settings
from sgpo_core.config.titles import title_of
from sgpo_core.errors import InputError
from sgpo_core.stages.dag import Pipeline
from sgpo_core.store.store import Store

# Prefect addresses a deployment as FLOW/DEPLOYMENT, so all of these share the flow name.
_sgpo_flow = flow(name="sgpo", persist_result=False)
_Work = Callable[[Pipeline], dict[str, Any]]


@_sgpo_flow
@cancellable
def full_pipeline(
    recipe: str = "demo",
    model: str | None = None,
    train_data: str | None = None,
    alpha: float | None = None,
    store: str = "artifacts",
    overrides: list[str] | None = None,
    name: str | None = None,
) -> dict[str, Any]:
    """Profile, plan, train and evaluate, reusing every stage that is cached.

    Args:
        recipe: A built-in recipe's name, or a TOML file.
        model: A model's folder or hub name, instead of the recipe's.
        train_data: A problem file or data set, instead of the recipe's.
        alpha: The share of the unsolved problems that joins every phase.
        store: The folder of the artifacts.
        overrides: Any other settings, each as KEY=VALUE.
        name: What to call this run. Unset: the recipe's name, with what differs from it.
    """
    return _run("run", recipe, store, _overrides(overrides, model, train_data, alpha, name))


@_sgpo_flow
@cancellable
def profile(
    recipe: str = "demo",
    model: str | None = None,
    train_data: str | None = None,
    store: str = "artifacts",
    overrides: list[str] | None = None,
) -> dict[str, Any]:
    """Sample every problem with the base model, and write the difficulty table."""
    return _run("profile", recipe, store, _overrides(overrides, model, train_data))


@_sgpo_flow
@cancellable
def plan(
    recipe: str = "demo",
    model: str | None = None,
    train_data: str | None = None,
    alpha: float | None = None,
    store: str = "artifacts",
    overrides: list[str] | None = None,
    table: str | None = None,
) -> dict[str, Any]:
    """Plan from the cached profile, or from a Parquet `table` with problem_id, successes and samples."""
    return _run(
        "plan",
        recipe,
        store,
        _overrides(overrides, model, train_data, alpha),
        partial(run_command, command="plan", table=table),
    )


@_sgpo_flow
@cancellable
def train(
    recipe: str = "demo",
    model: str | None = None,
    train_data: str | None = None,
    alpha: float | None = None,
    store: str = "artifacts",
    overrides: list[str] | None = None,
    name: str | None = None,
) -> dict[str, Any]:
    """Train on the cached plan, phase by phase."""
    return _run("train", recipe, store, _overrides(overrides, model, train_data, alpha, name))


@_sgpo_flow
@cancellable
def evaluate(
    recipe: str = "demo",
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
        found = find_run(Store(Path(store)), run)
        settings = load_settings(found.settings, own)
        return _in_flow("evaluate", recipe, settings, found.title, store, partial(evaluate_run, run=found))
    return _run("evaluate", recipe, store, own, evaluate_model if untrained else None)


@_sgpo_flow
@cancellable
def distill(
    recipe: str = "demo",
    model: str | None = None,
    train_data: str | None = None,
    student: str | None = None,
    store: str = "artifacts",
    overrides: list[str] | None = None,
) -> dict[str, Any]:
    """Train `model` unless that is cached, teach `student` its shortest right answers, and score both."""
    named = [f"distill.student={student}"] if student else []
    return _run("distill", recipe, store, [*_overrides(overrides, model, train_data), *named], run_distillation)


@_sgpo_flow
@cancellable
def merge(
    recipe: str = "demo",
    model: str | None = None,
    train_data: str | None = None,
    tuned: str | None = None,
    store: str = "artifacts",
    overrides: list[str] | None = None,
) -> dict[str, Any]:
    """Merge `tuned`, or else the recipe's final model, with what it was tuned from, and score all three."""
    named = [f"merge.tuned={tuned}"] if tuned else []
    return _run("merge", recipe, store, [*_overrides(overrides, model, train_data), *named], run_merge)


def _overrides(
    overrides: list[str] | None,
    model: str | None,
    train_data: str | None,
    alpha: float | None = None,
    name: str | None = None,
) -> list[str]:
    """Prefect takes no dotted parameter names, so the settings that change most often are parameters of their own."""
    named = {
        "model": model,
        "data.train": train_data,
        "plan.alpha": alpha,
        "name": name and json.dumps(name, ensure_ascii=False),
    }
    return [*(overrides or ()), *(f"{key}={value}" for key, value in named.items() if value is not None)]


def _run(command: str, recipe: str, store: str, overrides: list[str], work: _Work | None = None) -> dict[str, Any]:
    settings, title = load_settings(recipe, overrides), title_of(recipe, overrides)
    return _in_flow(command, recipe, settings, title, store, work or partial(run_command, command=command))


def _in_flow(command: str, recipe: str, settings: Settings, title: str, store: str, work: _Work) -> dict[str, Any]:
    label(
        title if command == "run" else f"{command}: {title}",
        "full-pipeline" if command == "run" else command,
        settings.plan.name,
    )
    with Relay() as relay:
        executor = only(command, recipe, TaskExecutor(), is_deployed())
        pipeline = Pipeline(settings, Store(Path(store), relay.say), relay, executor, retried_files(relay))
        pipeline.workspace.title = title
        result = work(pipeline)
        relay.finish(result)
    publishing.summary(result)
    return result
