"""Writes settings as a commented recipe. Python reads TOML, but cannot write it."""

import json
import re
import textwrap
from collections.abc import Iterator, Mapping
from datetime import date, time
from typing import Any

from sgpo_core.config.section import Section
from sgpo_core.config.settings import Settings
from sgpo_core.errors import InputError
from sgpo_core.text import printable

_WIDTH = 110


def recipe_text(values: Mapping[str, Any], reasons: Mapping[str, str], heading: str) -> str:
    """`reasons` are comments, by dotted key. A value of None is left out, which unsets it."""
    fields = Settings.model_fields
    sections = [name for name in fields if isinstance(fields[name].default, Section)]
    plain = {name: values[name] for name in fields if name in values and name not in sections}
    lines = [*_comment(heading), "", *_assignments(plain, reasons, "")]
    for name in sections:
        if body := list(_assignments(values.get(name, {}), reasons, f"{name}.")):
            lines += ["", f"[{name}]", *body]
    return "\n".join(lines) + "\n"


def _assignments(table: Mapping[str, Any], reasons: Mapping[str, str], prefix: str) -> Iterator[str]:
    for name, value in table.items():
        if value is not None:
            yield from _comment(reasons.get(prefix + name, ""))
            yield f"{name} = {_value(value)}"


def _comment(text: str) -> list[str]:
    """Line breaks and control characters in a file's or a column's name cannot end it."""
    lines = textwrap.wrap(printable(" ".join(text.split())), _WIDTH, break_long_words=False, break_on_hyphens=False)
    return [f"# {line}" for line in lines]


def _value(value: Any) -> str:
    if isinstance(value, str):
        return _string(value)
    if isinstance(value, Mapping):
        pairs = (f"{_key(name)} = {_value(each)}" for name, each in value.items() if each is not None)
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_value, value))}]"
    return value.isoformat() if isinstance(value, date | time) else str(value).lower()


def _key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else _string(name)


def _string(text: str) -> str:
    if re.search("[\ud800-\udfff]", text):
        raise InputError(f"{text!r} is not valid Unicode, so a recipe cannot hold it.")
    # JSON's escapes are TOML's too. It leaves some characters as they are that TOML forbids, or that hide text.
    quoted = json.dumps(text, ensure_ascii=False)
    return "".join(each if each.isprintable() else f"\\U{ord(each):08X}" for each in quoted)
