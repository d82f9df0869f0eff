"""The flows. Each is also a deployment, and a function that returns the command's `--json` object."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from sgpo.flows.listing import overrides_in
from sgpo.flows.parameters import sgpo_flow
from sgpo.tasks import publishing
from sgpo.tasks.labels import label
from sgpo.tasks.relay import Relay
from sgpo.tasks.stages import TaskRunner, in_tasks
from sgpo_core.commands import distill as distilling
from sgpo_core.commands import evaluate as evaluating
from sgpo_core.commands import merge as merging
from sgpo_core.commands import plan as planning
from sgpo_core.commands import profile as profiling
from sgpo_core.commands import run as running
from sgpo_core.commands import train as training
from sgpo_core.commands.session import Session
from sgpo_core.config.settings import Settings
from sgpo_core.config.titles import title_of
from sgpo_core.results.named_runs import settings_of, with_runs_found
from sgpo_core.results.runs import find_run

_Work = Callable[[Session, Settings], dict[str, Any]]
_Choice = Callable[[list[str], Session], tuple[str, Settings]]
"""Gives the title and the settings, from the overrides, where a stored run takes the recipe's place."""


@sgpo_flow
def full_pipeline(
    recipe: str | None = None,
    model: str | None = None,
    train_data: str | None = None,
    alpha: float | None = None,
    store: str = "artifacts",
    overrides: list[str] | None = None,
    name: str | None = None,
    redo: str | None = None,
    reward: str | None = None,
    from_run: str | None = None,
) -> dict[str, Any]:
    """Profile, plan, train and evaluate, reusing every stage that is cached."""
    choose = partial(running.going_on, from_run) if from_run else None
    return _run(locals(), partial(running.run, redo=redo), choose)


@sgpo_flow
def profile(
    recipe: str | None = None,
    model: str | None = None,
    train_data: str | None = None,
    store: str = "artifacts",
    overrides: list[str] | None = None,
    reward: str | None = None,
) -> dict[str, Any]:
    """Sample every problem with the base model, and write the difficulty table."""
    return _run(locals(), profiling.profile)


@sgpo_flow
def plan(
    recipe: str | None = None,
    model: str | None = None,
    train_data: str | None = None,
    alpha: float | None = None,
    store: str = "artifacts",
    overrides: list[str] | None = None,
    table: str | None = None,
    reward: str | None = None,
) -> dict[str, Any]:
    """Plan from the cached profile."""
    return _run(locals(), partial(planning.plan, table=table))


@sgpo_flow
def train(
    recipe: str | None = None,
    model: str | None = None,
    train_data: str | None = None,
    alpha: float | None = None,
    store: str = "artifacts",
    overrides: list[str] | None = None,
    name: str | None = None,
    reward: str | None = None,
) -> dict[str, Any]:
    """Train on the cached plan, phase by phase."""
    return _run(locals(), training.train)


@sgpo_flow
def evaluate(
    recipe: str | None = None,
    model: str | None = None,
    train_data: str | None = None,
    alpha: float | None = None,
    store: str = "artifacts",
    overrides: list[str] | None = None,
    run: str | None = None,
    untrained: bool = False,
    checkpoint: Literal["last", "best"] = "last",
    reward: str | None = None,
) -> dict[str, Any]:
    """Score the base model and the cached final model on every benchmark."""
    evaluating.require_one_thing(run, untrained, checkpoint)
    if not run:
        return _run(locals(), evaluating.evaluate_model if untrained else evaluating.evaluate)

    def choose(own: list[str], session: Session) -> tuple[str, Settings]:
        found = find_run(session.store, run)
        return found.title, with_runs_found(settings_of(found, own), session.store)

    def work(session: Session, settings: Settings) -> dict[str, Any]:
        return evaluating.evaluate_run(session, settings, find_run(session.store, run), checkpoint)

    return _run(locals(), work, choose)


@sgpo_flow
def distill(
    recipe: str | None = None,
    model: str | None = None,
    train_data: str | None = None,
    student: str | None = None,
    store: str = "artifacts",
    overrides: list[str] | None = None,
    reward: str | None = None,
) -> dict[str, Any]:
    """Train the model unless that is cached, teach a student its shortest right answers, and score both."""
    return _run(locals(), distilling.distill)


@sgpo_flow
def merge(
    recipe: str | None = None,
    model: str | None = None,
    train_data: str | None = None,
    tuned: str | None = None,
    store: str = "artifacts",
    overrides: list[str] | None = None,
    reward: str | None = None,
) -> dict[str, Any]:
    """Merge a tuned model with what it was tuned from, and score all three."""
    return _run(locals(), merging.merge)


def _run(parameters: Mapping[str, Any], work: _Work, choose: _Choice | None = None) -> dict[str, Any]:
    recipe, overrides = parameters["recipe"], overrides_in(parameters)
    with Relay() as relay:
        session = in_tasks(Path(parameters["store"]), relay, recipe)
        if choose:
            title, settings = choose(overrides, session)
        else:
            title, settings = title_of(recipe, overrides), session.settings(overrides)
        label(title if choose else None, settings.plan.name)
        result = work(replace(session, title=title, runner=TaskRunner(relay, settings.plan)), settings)
        relay.finish(result)
    publishing.summary(result)
    return result
