"""What a run is called where it has no name."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import PurePath

from sgpo_core.config.load import load_settings
from sgpo_core.errors import InputError
from sgpo_core.text import printable

_LONGEST = 100


def title_of(recipe: str | None, overrides: Sequence[str]) -> str:
    """Its name, or else the recipe's with the overrides that change something."""
    settings = load_settings(recipe, overrides)
    if settings.name:
        return printable(settings.name)
    is_demo = recipe is None and settings.data.train == load_settings(None).data.train
    parts = [PurePath(recipe or ("demo" if is_demo else "")).name.removesuffix(".toml")]
    for key, override in {override.partition("=")[0].strip(): override for override in overrides}.items():
        # One that cannot be left out does change something.
        with suppress(InputError):
            if load_settings(recipe, [own for own in overrides if own.partition("=")[0].strip() != key]) == settings:
                continue
        value = override.partition("=")[2].strip()
        parts.append(f"{key}={PurePath(value).name if value.startswith(('/', '~')) else value}")
    title = " ".join(printable(" ".join(parts)).split())
    return title if len(title) <= _LONGEST else f"{title[: _LONGEST - 1]}…"
