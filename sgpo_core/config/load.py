"""From a recipe and KEY=VALUE overrides to settings."""

import json
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any, get_args

from pydantic import ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from sgpo_core.config.section import Section
from sgpo_core.config.settings import Settings
from sgpo_core.config.suggestions import explain_unknown
from sgpo_core.errors import InputError

_RECIPES = files("sgpo_core.recipes")
_SECRET = re.compile(r"://[^/\s]*@|\bhf_[A-Za-z0-9]{30,}")


def builtin_recipes() -> list[str]:
    return sorted(file.name.removesuffix(".toml") for file in _RECIPES.iterdir() if file.name.endswith(".toml"))


def load_settings(recipe: str | Settings | None, overrides: Sequence[str] = ()) -> Settings:
    """With no recipe, the overrides apply to the plain defaults."""
    if isinstance(recipe, Settings):
        values = recipe.model_dump(exclude_unset=True)
    else:
        values = {} if recipe is None else _read_recipe(recipe, Path(), ())
    return settings_from(with_overrides(values, overrides))


def with_overrides(values: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    for override in overrides:
        values = merged(values, _parse_override(override))
    return values


def settings_from(values: Mapping[str, Any]) -> Settings:
    if _SECRET.search(repr(values)):
        raise InputError("A setting holds a token or a password, which would be saved. Set HF_TOKEN instead.")
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        problems = {_dotted(detail["loc"]): _explain(detail) for detail in reversed(error.errors())}
        # A union also fails as each of its other members, which says nothing of the fault within it.
        deepest = (text for key, text in problems.items() if not any(own.startswith(f"{key}.") for own in problems))
        raise InputError("\n".join(reversed(list(deepest)))) from None


def setting_fields(section: type[Section] = Settings, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every dotted key."""
    for name, field in section.model_fields.items():
        if isinstance(field.default, Section):
            yield from setting_fields(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name, field


def _read_recipe(recipe: str, folder: Path, seen: tuple[Path, ...]) -> dict[str, Any]:
    path = Path(str(_RECIPES / f"{recipe}.toml")) if recipe in builtin_recipes() else folder / Path(recipe).expanduser()
    if not path.is_file():
        raise InputError(f"There is no recipe {recipe!r}. Give a TOML file or one of: {', '.join(builtin_recipes())}.")
    if path.resolve() in seen:
        raise InputError(f"The recipe {path} extends itself.")
    try:
        data = path.read_bytes()
        values = tomllib.loads(data.decode(json.detect_encoding(data)))
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the recipe {path} as TOML: {error}") from None
    if "extends" not in values:
        return values
    return merged(_read_recipe(str(values.pop("extends")), path.parent, (*seen, path.resolve())), values)


def _parse_override(override: str) -> dict[str, Any]:
    key, equals, text = override.partition("=")
    key = key.strip()
    if not (key and equals):
        raise InputError(f"An override must be KEY=VALUE, not {override!r}.")
    field = dict(setting_fields()).get(key)
    types = (field.annotation, *get_args(field.annotation)) if field else ()
    value: Any
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except ValueError:
        value = text
    is_one_source = key == "data.train" and not isinstance(value, list | dict)
    is_text = is_one_source or (field and field.annotation in (str, str | None))
    if text in ("none", "null") and type(None) in types:
        value = None
    elif is_text and not isinstance(value, str):
        value = text  # A folder may well be called 2026.
    first, *rest = key.split(".")
    for part in reversed(rest):
        value = {part: value}
    return {first: value}


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    values = dict(base)
    for key, value in changes.items():
        both_tables = isinstance(value, dict) and isinstance(values.get(key), dict)
        values[key] = merged(values[key], value) if both_tables else value
    return values


def _dotted(place: Sequence[int | str]) -> str:
    """Without the names that pydantic gives the members of a union."""
    return ".".join(str(part) for part in place if re.fullmatch(r"[a-z_0-9]+", str(part)) and part != "str")


def _explain(detail: ErrorDetails) -> str:
    key, known = _dotted(detail["loc"]), [own for own, _ in setting_fields()]
    if detail["type"] == "extra_forbidden":
        *within, name = detail["loc"]
        return "\n".join(explain_unknown(f"{_dotted(within)}.{name}".lstrip("."), detail["input"], known))
    if key == "model" and isinstance(table := detail["input"], dict) and table:
        # Here it is a name, where other trainers have a section.
        return "\n".join(line for name in table for line in explain_unknown(f"model.{name}", table[name], known))
    message = detail["msg"].removeprefix("Value error, ")
    if detail["type"] == "value_error":
        return f"Bad settings: {message}." if not key or key in message else f"Bad setting {key}: {message}."
    return f"Bad setting {key} = {detail['input']!r}: {message}."
