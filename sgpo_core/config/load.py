"""From a recipe and KEY=VALUE overrides to settings."""

import json
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import reduce
from importlib.resources import files
from pathlib import Path
from typing import Any, get_args

import tomlkit
from pydantic import ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from sgpo_core.config.data import GYM, DataSettings
from sgpo_core.config.recipe_text import inline
from sgpo_core.config.secrets import refuse_secrets, secrets_in
from sgpo_core.config.section import Section
from sgpo_core.config.settings import Settings
from sgpo_core.config.suggestions import explain_unknown
from sgpo_core.errors import InputError

_RECIPES = Path(str(files("sgpo_core.recipes")))
_BUILT_IN, _HOLDOUT = "builtin:", "holdout:0.1"
_PROSE = ("prompt.template", "prompt.system", "prompt.prefill", "sampling.stop", "reward.judge.rubric", "merge.trace")


def builtin_recipes() -> list[str]:
    return sorted(file.name.removesuffix(".toml") for file in _RECIPES.iterdir() if file.name.endswith(".toml"))


def load_settings(recipe: str | Settings | None, overrides: Sequence[str] = ()) -> Settings:
    """With no recipe, it is the demo, unless the overrides name training data of the user's own."""
    if isinstance(recipe, Settings):
        return settings_from(with_overrides(recipe.model_dump(exclude_unset=True), overrides))
    recipes = _recipes("demo" if recipe is None else recipe, Path(), ())
    if not _trains_on_built_in(with_overrides(reduce(merged, recipes.values()), overrides)):
        recipes = {path: _for_own_data(path, values) for path, values in recipes.items() if recipe is not None}
    values = with_overrides(reduce(merged, recipes.values(), {}), overrides)
    if (settings := settings_from(values)).reward.verifier == "none":
        return settings
    return settings_from(merged({"data": {"eval": _default_benchmarks(settings.data)}}, values))


def as_overrides(values: Mapping[str, Any]) -> list[str]:
    """From dotted keys with values that TOML can hold. None unsets a setting."""
    return [f"{key}={_written(key, value)}" for key, value in values.items()]


def given(values: Mapping[str, Any]) -> list[str]:
    """The overrides of those settings that have an option or a parameter of their own, where that was given."""
    return as_overrides({key: value for key, value in values.items() if value not in (None, "")})


def chosen(settings: Settings) -> dict[str, Any]:
    """The fewest values that give these settings."""
    whole = settings.model_dump(mode="json")
    values = settings.model_dump(mode="json", exclude_defaults=True)
    # Where one setting moves another's default, the plain default may have been a choice.
    sections = [name for name in values if isinstance(values[name], dict)] + ["plan", "train", "data"]
    values |= {name: dict(whole[name]) for name in sections}
    for name in dict.fromkeys(sections):
        for key, value in reversed(whole[name].items()):
            del values[name][key]
            if not _gives(values, whole):
                values[name][key] = value
    return {name: dict(reversed(own.items())) if isinstance(own, dict) else own for name, own in values.items() if own}


def holds_secret(override: str) -> bool:
    """It takes any text that a command is given, such as a model's URL."""
    with suppress(InputError):
        if any(secrets_in(_parse_override(override))):
            return True
    return any(secrets_in(override, ("text",)))


def with_overrides(values: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    for override in overrides:
        values = merged(values, _parse_override(override))
    return values


def settings_from(values: Mapping[str, Any]) -> Settings:
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        faults = [detail for detail in error.errors() if detail["type"] != "default_factory_not_called"]
        problems = {_dotted(detail["loc"]): _explain(detail) for detail in reversed(faults)}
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


def _gives(values: Mapping[str, Any], whole: Mapping[str, Any]) -> bool:
    with suppress(ValidationError):
        return Settings.model_validate(values).model_dump(mode="json") == whole
    return False


def _written(key: str, value: Any) -> str:
    """A text is quoted only if it would be read as something else."""
    with suppress(InputError):
        if isinstance(value, str) and _parse_override(f"{key}={value}") == _nested(key, value):
            return value
    return "none" if value is None else str(tomlkit.item(inline(value)).as_string())


def _trains_on_built_in(values: Mapping[str, Any]) -> bool:
    try:
        data = DataSettings(train=values["data"]["train"])
    except (KeyError, TypeError, ValidationError):
        return True
    return all(source.path.startswith(_BUILT_IN) for source in data.train_sources())


def _for_own_data(path: Path, values: dict[str, Any]) -> dict[str, Any]:
    """The limits that keep a built-in task small would cut off the user's answers, and leave their problems out."""
    if path.parent == _RECIPES and "train" in values.get("data", {}) and _trains_on_built_in(values):
        values["data"].pop("limit", None)
        values.get("sampling", {}).pop("max_tokens", None)
    return values


def _default_benchmarks(data: DataSettings) -> list[Any]:
    """A generated task makes further problems. Any other gives up a share of its own."""
    sources = data.train_sources()
    if not all(source.path.startswith((_BUILT_IN, GYM)) for source in sources):
        return [_HOLDOUT]
    benchmarks: list[Any] = []
    for source in sources:
        own = source.model_dump(include={"name", "prompt", "reward"}, exclude_defaults=True)
        if options := {name: value for name, value in source.gym.items() if name not in ("size", "seed")}:
            own["gym"] = options
        path = source.path if source.path.startswith(GYM) else f"{source.path.removesuffix('-test')}-test"
        benchmarks.append(own | {"path": path} if own else path)
    return benchmarks


def _recipes(recipe: str, folder: Path, seen: tuple[Path, ...]) -> dict[Path, dict[str, Any]]:
    """Those that it extends, and then itself."""
    path = _RECIPES / f"{recipe}.toml" if recipe in builtin_recipes() else folder / Path(recipe).expanduser()
    if not path.is_file():
        refuse_secrets({"recipe": recipe})
        raise InputError(f"There is no recipe {recipe!r}. Give a TOML file or one of: {', '.join(builtin_recipes())}.")
    if path.resolve() in seen:
        raise InputError(f"The recipe {path} extends itself.")
    try:
        data = path.read_bytes()
        values = tomllib.loads(data.decode(json.detect_encoding(data)))
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the recipe {path} as TOML: {error}") from None
    if "extends" not in values:
        return {path: values}
    return _recipes(str(values.pop("extends")), path.parent, (*seen, path.resolve())) | {path: values}


def _parse_override(override: str) -> dict[str, Any]:
    key, equals, text = override.partition("=")
    key = key.strip()
    if not (key and equals):
        refuse_secrets({"an override": override})
        raise InputError(f"An override must be KEY=VALUE, not {override!r}.")
    if key not in _PROSE:
        text = text.strip("\r\n")  # A form adds one.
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
    return _nested(key, value)


def _nested(key: str, value: Any) -> dict[str, Any]:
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
