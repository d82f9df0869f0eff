"""The flows. Each is also a deployment, and a function that returns the command's `--json` object."""

from pathlib import Path
from typing import Any

from prefect import flow

from sgpo.tasks import publishing
from sgpo.tasks.relay import Relay
from sgpo.tasks.stages import TaskExecutor, retried_files
from sgpo_core.commands.distill import run_distillation
from sgpo_core.commands.merge import run_merge
from sgpo_core.commands.run import only, run_command
from sgpo_core.config.load import load_settings
from sgpo_core.stages.dag import Pipeline
from sgpo_core.store.store import Store

# Prefect addresses a deployment as FLOW/DEPLOYMENT, so all of these share the flow name.
_sgpo_flow = flow(name="sgpo", persist_result=False)


@_sgpo_flow
def full_pipeline(
    recipe: str = "demo",
    model: str | None = None,
    train_data: str | None = None,
    alpha: float | None = None,
    store: str = "artifacts",
    overrides: list[str] | None = None,
) -> dict[str, Any]:
    """Profile, plan, train and evaluate, reusing every stage that is cached.

    Args:
        recipe: A built-in recipe's name, or a TOML file.
        model: A model's folder or hub name, instead of the recipe's.
        train_data: A problem file or data set, instead of the recipe's.
        alpha: The share of the unsolved problems that joins every phase.
        store: The folder of the artifacts.
        overrides: Any other settings, each as KEY=VALUE.
    """
    return _run("run", recipe, store, _overrides(overrides, model, train_data, alpha))


@_sgpo_flow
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
    return _run("plan", recipe, store, _overrides(overrides, model, train_data, alpha), table)


@_sgpo_flow
def train(
    recipe: str = "demo",
    model: str | None = None,
    train_data: str | None = None,
    alpha: float | None = None,
    store: str = "artifacts",
    overrides: list[str] | None = None,
) -> dict[str, Any]:
    """Train on the cached plan, phase by phase."""
    return _run("train", recipe, store, _overrides(overrides, model, train_data, alpha))


@_sgpo_flow
def evaluate(
    recipe: str = "demo",
    model: str | None = None,
    train_data: str | None = None,
    alpha: float | None = None,
    store: str = "artifacts",
    overrides: list[str] | None = None,
) -> dict[str, Any]:
    """Score the base model and the cached final model on every benchmark."""
    return _run("evaluate", recipe, store, _overrides(overrides, model, train_data, alpha))


@_sgpo_flow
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
    return _run("distill", recipe, store, [*_overrides(overrides, model, train_data), *named])


@_sgpo_flow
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
    return _run("merge", recipe, store, [*_overrides(overrides, model, train_data), *named])


def _overrides(
    overrides: list[str] | None, model: str | None, train_data: str | None, alpha: float | None = None
) -> list[str]:
    """Prefect takes no dotted parameter names, so the settings that change most often are parameters of their own."""
    named = {"model": model, "data.train": train_data, "plan.alpha": alpha}
    return [*(overrides or ()), *(f"{key}={value}" for key, value in named.items() if value is not None)]


def _run(command: str, recipe: str, store: str, overrides: list[str], table: str | None = None) -> dict[str, Any]:
    settings = load_settings(recipe, overrides)
    with Relay() as relay:
        executor = only(command, recipe, TaskExecutor())
        pipeline = Pipeline(settings, Store(Path(store), relay.say), relay, executor, retried_files(relay))
        own = {"distill": run_distillation, "merge": run_merge}.get(command)
        result = own(pipeline) if own else run_command(pipeline, command, table)
    publishing.summary(result)
    return result
