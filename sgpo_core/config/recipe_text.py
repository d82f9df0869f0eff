"""Writes settings as a commented recipe."""

import re
import textwrap
from collections.abc import Mapping
from typing import Any

import tomlkit
from tomlkit.items import Table

from sgpo_core.config.section import Section
from sgpo_core.config.settings import Settings
from sgpo_core.errors import InputError
from sgpo_core.text import printable

_WIDTH = 110


def recipe_text(values: Mapping[str, Any], reasons: Mapping[str, str], heading: str) -> str:
    """`reasons` are comments, by dotted key. A value of None is left out, which unsets it."""
    fields = Settings.model_fields
    sections = [name for name in fields if isinstance(fields[name].default, Section)]
    recipe = tomlkit.document()
    _comment(recipe, heading)
    recipe.add(tomlkit.nl())
    _fill(recipe, {name: values.get(name) for name in fields if name not in sections}, reasons, "")
    for name in sections:
        _fill(table := tomlkit.table(), values.get(name, {}), reasons, f"{name}.")
        if table:
            recipe.add(name, table)
    return tomlkit.dumps(recipe)


def _fill(table: tomlkit.TOMLDocument | Table, values: Mapping[str, Any], reasons: Mapping[str, str], at: str) -> None:
    for name, value in values.items():
        if value is not None:
            _comment(table, reasons.get(at + name, ""))
            table.add(name, inline(value))


def _comment(table: tomlkit.TOMLDocument | Table, text: str) -> None:
    """Line breaks and control characters in a file's or a column's name cannot end it."""
    for line in textwrap.wrap(
        printable(" ".join(text.split())), _WIDTH, break_long_words=False, break_on_hyphens=False
    ):
        table.add(tomlkit.comment(line))


def inline(value: Any) -> Any:
    """On one line, so that it stays under its comment."""
    if isinstance(value, Mapping):
        (table := tomlkit.inline_table()).update({name: inline(own) for name, own in value.items() if own is not None})
        return table
    if isinstance(value, list | tuple):
        (array := tomlkit.array()).extend(map(inline, value))
        return array
    if isinstance(value, str) and re.search("[\ud800-\udfff]", value):
        raise InputError(f"{value!r} is not valid Unicode, so a recipe cannot hold it.")
    return value
