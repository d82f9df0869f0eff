"""Derives a stage's key from its fields, so that nothing can change a result without changing the key."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import Field, dataclass, fields, is_dataclass
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel

_T = TypeVar("_T")


@dataclass(frozen=True)
class KeyedBy:
    """Annotates a field of which the stage reads only a part."""

    view: Callable[[Any], Any] | None


Unkeyed = Annotated[_T, KeyedBy(None)]
"""A field that cannot change the result: a name for messages, or where to stop, to look or to save."""


def describe(value: Any) -> Any:
    """As JSON. What is at its default is left out, so that a new setting orphans nothing."""
    if hasattr(value, "identity"):
        return value.identity() if callable(value.identity) else value.identity
    if isinstance(value, BaseModel):
        return but_for(value)
    if is_dataclass(value):
        described = {name: describe(view(content)) for name, view, content in _keyed_fields(value)}
        return {name: own for name, own in described.items() if own not in (None, {}, [])}
    if isinstance(value, Mapping):
        return {name: describe(own) for name, own in value.items()}
    return [*map(describe, value)] if isinstance(value, list | tuple) else value


def but_for(settings: BaseModel, *names: str) -> dict[str, Any]:
    return settings.model_dump(mode="json", exclude=set(names), exclude_defaults=True)


def within(value: Any) -> Iterator[Any]:
    """The value itself, and all that its keyed fields hold."""
    yield value
    if is_dataclass(value) or isinstance(value, list | tuple):
        for part in value if isinstance(value, list | tuple) else (own for *_, own in _keyed_fields(value)):
            yield from within(part)


def view_of(field: Field[Any]) -> Callable[[Any], Any] | None:
    marks = (mark for mark in getattr(field.type, "__metadata__", ()) if isinstance(mark, KeyedBy))
    return next((mark.view for mark in marks), lambda whole: whole)


def _keyed_fields(value: Any) -> Iterator[tuple[str, Callable[[Any], Any], Any]]:
    for field in fields(value):
        content = getattr(value, field.name)
        if (view := view_of(field)) and not (type(content) is type(field.default) and content == field.default):
            yield field.name, view, content
