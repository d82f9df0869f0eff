"""What a run is called where it has no name."""

from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import PurePath

from sgpo_core.config.load import holds_secret, load_settings, with_overrides
from sgpo_core.config.settings import Settings
from sgpo_core.errors import InputError
from sgpo_core.text import printable

LONGEST_NAME = 100
_LONGEST_VALUE = 48


def title_of(recipe: str | None, overrides: Sequence[str], origin: tuple[str, Settings] | None = None) -> str:
    """Its name, or else the recipe's with the overrides that change something. Bad settings get a title too.

    `origin` is the title and the settings of a run that takes the recipe's place.
    """
    by_key = {override.partition("=")[0].strip(): override for override in overrides if not holds_secret(override)}
    if "name" in by_key and (name := with_overrides({}, [by_key["name"]])["name"]):
        return printable(name)

    def without(key: str | None) -> Settings | None:
        with suppress(InputError):
            others = [own for own in overrides if own.partition("=")[0].strip() != key]
            return load_settings(origin[1] if origin else recipe, others)
        return None

    if (settings := without(None)) and settings.name:
        return printable(settings.name)
    is_demo = recipe is None and (not settings or settings.data.train == load_settings(None).data.train)
    named = "" if holds_secret(recipe or "") else PurePath(recipe or "demo" * is_demo).name.removesuffix(".toml")
    changes = [_change(override) for key, override in by_key.items() if not settings or without(key) != settings]
    # A list shows only the beginning of a long title, and the overrides that runs share are given first.
    changes = changes[::-1] if len(" ".join(changes)) > LONGEST_NAME // 2 else changes
    return " ".join(printable(" ".join([f"from {origin[0]}:" if origin else named, *changes])).split()).rstrip(":")


def shortened(text: str, length: int) -> str:
    """With a digest in place of its middle, so that different texts stay different."""
    half, digest = (length - 8) // 2, sha256(text.encode(errors="replace")).hexdigest()[:6]
    return text if len(text) <= length else f"{text[:half]}…{digest}…{text[-half:]}"


def _change(override: str) -> str:
    key, equals, value = (part.strip() for part in override.partition("="))
    if value.startswith(("/", "~")):
        # Rows and functions from Python differ only in the key of the folder that they are stored in.
        path = PurePath(value)
        value = f"{path.name}@{path.parent.name[:6]}" if path.parent.parent.name == "given" else path.name
    return key + equals + shortened(value, _LONGEST_VALUE)
