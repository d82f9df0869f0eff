"""A Python function as a tool: the schema that the model is shown, and the check of its arguments."""

import ast
import inspect
import json
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any, cast, get_type_hints

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError

from sgpo_core.errors import InputError

_NOT_TOOLS = ("reset", "get_reward")
Function = Callable[..., Any]


class BadCall(Exception):
    """Its message is for the model."""


class ToolFault(Exception):
    """Not the model's doing, so it fails the episode."""


class Bare(str):
    """An argument in a format that writes every value without quotes, so that `None` may be a word or no value."""


def schema_of(name: str, function: Function) -> dict[str, Any]:
    """As transformers and TRL write it. They need type hints and a docstring with `Args:`, and we do not."""
    from transformers.utils.chat_template_utils import (
        DocstringParsingException,
        TypeHintParsingException,
        get_json_schema,
    )

    function = function if inspect.ismethod(function) else inspect.unwrap(function)
    try:
        schema = get_json_schema(function)["function"]
    except (DocstringParsingException, TypeHintParsingException, AttributeError, NameError):
        try:
            parameters = TypeAdapter(cast(Any, function)).json_schema()
        except (PydanticUserError, NameError) as error:
            raise InputError(f"The tool {name} takes something that JSON cannot hold: {error}") from None
        schema = {"description": inspect.getdoc(function) or "", "parameters": parameters}
    return {"type": "function", "function": {"name": name} | schema | {"name": name}}


def methods_of(environment: object) -> dict[str, Function]:
    """Those that are tools."""
    public = (name for name in dir(environment) if not name.startswith("_") and name not in _NOT_TOOLS)
    own = (name for name in public if inspect.isroutine(inspect.getattr_static(environment, name, None)))
    return {name: method for name in own if inspect.ismethod(method := getattr(environment, name))}


def taken_by(function: Function, row: dict[str, Any]) -> dict[str, Any]:
    """The columns that it has parameters for."""
    parameters = inspect.signature(function).parameters
    takes_all = any(own.kind is own.VAR_KEYWORD for own in parameters.values())
    return {name: value for name, value in row.items() if takes_all or name in parameters}


def plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def as_text(result: Any) -> str:
    return json.dumps(result, ensure_ascii=False, default=plain) if isinstance(result, list | dict) else str(result)


def typed(arguments: dict[str, Any], schema: dict[str, Any]) -> dict[str, Any]:
    """For a tool that is known by its schema alone. What was written without quotes is JSON, unless text is wanted."""
    properties = schema["function"].get("parameters", {}).get("properties", {})

    def value_of(name: str, written: Any) -> Any:
        kind = properties.get(name, {})
        if isinstance(written, Bare) and not any(
            "string" in own.get("type", ()) for own in (kind, *kind.get("anyOf", ()))
        ):
            return _parsed(written)
        return str(written) if isinstance(written, Bare) else written

    return {name: value_of(name, written) for name, written in arguments.items()}


def _parsed(text: str) -> Any:
    """Templates write a list as JSON, or as Python does."""
    for read in (json.loads, ast.literal_eval):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return json.loads(json.dumps(read(text)))
    return str(text)


def checked(function: Function, arguments: Any) -> inspect.BoundArguments:
    """Each argument becomes the type that its hint names, since some formats write all of them as text."""
    if not isinstance(arguments, dict):
        raise BadCall("the arguments must be an object, with a name for each")
    try:
        bound = inspect.signature(function).bind(**arguments)
    except TypeError as error:
        raise BadCall(str(error)) from None
    types = _types(inspect.unwrap(getattr(function, "__func__", function)))
    for name, value in arguments.items():
        parameter = bound.signature.parameters.get(name)
        if parameter and name in bound.arguments and parameter.kind is not parameter.VAR_KEYWORD:
            bound.arguments[name] = _converted(parameter, value, types.get(name))
    return bound


@lru_cache(maxsize=1024)
def _types(function: Function) -> dict[str, TypeAdapter[Any]]:
    hints = get_type_hints(function) if inspect.isfunction(function) else {}
    config = ConfigDict(coerce_numbers_to_str=True, arbitrary_types_allowed=True)
    # Within a tuple, since pydantic takes no config for a bare model.
    return {name: TypeAdapter(tuple[hint], config=config) for name, hint in hints.items() if name != "return"}  # type: ignore[valid-type]


def _converted(parameter: inspect.Parameter, value: Any, kind: TypeAdapter[Any] | None) -> Any:
    is_none = value is None or (isinstance(value, Bare) and value.strip() in ("None", "null"))
    if is_none and parameter.default is None:
        return None
    given = str(value) if isinstance(value, Bare) else value
    if kind is None:
        return given
    if is_none:
        with suppress(ValidationError):
            return kind.validate_python([None])[0]
    try:
        return kind.validate_python([given])[0]
    except ValidationError as error:
        # Templates write a list as JSON, or as Python does.
        for read in (json.loads, ast.literal_eval):
            with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                return kind.validate_python([read(given)])[0]
        raise BadCall(f"{parameter.name}: {error.errors()[0]['msg']}") from None
