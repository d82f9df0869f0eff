"""Settings may name a finished run. Each such name is looked up once, and the run's record keeps what it stood for."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sgpo_core.config.load import as_overrides, chosen, given, load_settings, settings_from, with_overrides
from sgpo_core.config.settings import Settings
from sgpo_core.errors import InputError
from sgpo_core.results.runs import NoSuchRun, Run, find_run
from sgpo_core.stages.model_source import find_model
from sgpo_core.store.ownership import KEY
from sgpo_core.store.store import Store
from sgpo_core.store.upkeep import dotted

_MODELS = ("model", "teacher.model", "train.critic", "reward.model", "merge.tuned", "distill.student")


def with_runs_found(settings: Settings, store: Store) -> Settings:
    if folders := _folders(settings.model_dump(), store, settings.name):
        settings = load_settings(settings, folders)
    if settings.continues and not KEY.fullmatch(settings.continues):
        return _continuing(settings, find_run(store, settings.continues))
    return settings


def with_folders(overrides: Sequence[str], store: Store) -> list[str]:
    """For settings that are not whole yet."""
    return [*overrides, *_folders(with_overrides({}, overrides), store)]


def _folders(values: dict[str, Any], store: Store, own_name: str | None = None) -> list[str]:
    """An override for each model that is a run's."""
    named = dotted(values)
    return given({key: model_folder(str(named[key]), store, own_name) for key in filter(named.get, _MODELS)})


def model_folder(name: str, store: Store, own_name: str | None = None) -> str | None:
    """Of the final model of the run that is called so. A folder comes first, and `owner/name` is always the hub's."""
    if re.fullmatch(r"\S*/\S*", name) or Path(name).expanduser().is_dir() or not store.exists:
        return None
    try:
        run = find_run(store, name)
    except NoSuchRun as error:
        store.say(f"The model is looked for on the hub. {error}")
        return None
    if name == run.settings.model:
        return None  # A run may be called after the hub model that it began with.
    _require_other_name(run, own_name)
    run.require_finished()
    results = run.results()
    return str(results.model(results.last))


def settings_of(run: Run, overrides: Sequence[str]) -> Settings:
    """Its own with these changes. What merely followed from one of its settings follows the new one."""
    return load_settings(settings_from(chosen(run.settings)), overrides)


def _continuing(settings: Settings, run: Run) -> Settings:
    _require_other_name(run, settings.name)
    instead = f"To start a new optimizer on its weights, give a recipe with --set model={run.record.id}, and no --from."
    if not (state := run.newest_state()):
        raise InputError(
            f"The store has no weights with an optimizer state of the run {run.title}. "
            + (instead if run.record.finished else "Repeat its command, and let it finish.")
        )
    before, after = (_state_shape(own) for own in (run.settings, settings))
    if key := next((key for key in before if before[key] != after[key]), None):
        raise InputError(f"The optimizer state of the run {run.title} does not fit another {key}. {instead}")
    results, changes = run.results(), dict[str, str | None](continues=state.key)
    if find_model(settings.model, settings.trust_remote_code).identity != results.base_identity:
        raise InputError(f"The model {settings.model} is not the one that the run {run.title} began with.")
    if warm_start := results.supervised.get("before"):
        changes |= {"model": str(results.model(warm_start)), "sft.before": None}
    return load_settings(settings, as_overrides(changes))


def _state_shape(settings: Settings) -> dict[str, object]:
    train = settings.train
    adapters = {"train.lora_rank": train.lora_rank, "train.lora_alpha": train.lora_alpha}
    critic = {"train.objective": train.objective == "ppo", "train.critic": train.critic}
    return adapters | critic | {"sft.before": settings.sft.before}


def _require_other_name(run: Run, name: str | None) -> None:
    if name and name == run.record.name:
        raise InputError(f"This run would learn from {name}, and then replace it under that name. Give it another.")
