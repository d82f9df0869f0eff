"""The settings that a report or a model card shows. Both get published, so a local file goes by its name alone."""

import re
from pathlib import PurePath
from typing import Any

from sgpo_core.config.environment import is_address
from sgpo_core.config.settings import Settings
from sgpo_core.store.upkeep import dotted

_SECTIONS = {"seed", "prompt", "sampling", "reward", "environment", "profile", "plan", "train", "teacher", "eval"}
_FILES = re.compile(
    r"plan\.(strategy|table)|train\.critic|teacher\.model|reward\.(verifier|model)|"
    r"environment\.(agent|tools|factory|\w*controllers)"
)
_PRIVATE = re.compile(
    r"teacher\.server|environment\.mcp|"
    r"reward\.(judge\.(url|key_variable)|sandbox\.(folders|command)|code\.(compile|run))"
)


def shown_settings(settings: Settings) -> dict[str, Any]:
    """By dotted key, without the sections that are not in use."""
    values = settings.model_dump(mode="json", include=_SECTIONS, exclude_none=True)
    sources = (*settings.data.train_sources(), *settings.data.eval_sources())
    used = {settings.verifier_for(source).verifier for source in sources}
    used |= {own.function for own in settings.reward.functions}
    unused = {"judge": "judge" not in used, "code": "code" not in used}
    unused["sandbox"] = unused["code"] and "python" not in settings.environment.tools
    values["reward"] = {name: value for name, value in values["reward"].items() if not unused.get(name)}
    values["reward"]["functions"] = [f"{own.weight:g} × {own.label}" for own in settings.reward.functions]
    if not settings.environment.has_episodes:
        del values["environment"]
    if not settings.teacher.model:
        del values["teacher"]
    shown = {name: value for name, value in dotted(values).items() if value != [] and not _PRIVATE.fullmatch(name)}
    return {name: _file_names(value) if _FILES.fullmatch(name) else value for name, value in shown.items()}


def _file_names(value: Any) -> Any:
    if isinstance(value, list):
        return [*map(_file_names, value)]
    return "a server" if is_address(value) else PurePath(value).name
