"""Single values: finding them in a row, and reading them as text."""

import ast
import json
import math
import re
import unicodedata
import warnings
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from typing import Any

_LISTED = re.compile(r"""\[[\s\[]*[{"']|\{\s*["']""")
_SURROGATE = re.compile("[\ud800-\udfff]")
_MAX_EXPONENT = 10_000
_MAX_LISTED = 200_000


@lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    """ "Final Answer", "final_answer" and "finalAnswer" are one name."""
    return re.sub(r"[\W_]+", "", name.casefold())


def lookup(value: Any, path: str) -> Any:
    """The value at a dotted path, or None. An exact name wins over one in another case."""
    value = structured(value)
    if isinstance(value, list) and path.partition(".")[0].isdecimal():
        value = {str(index): each for index, each in enumerate(value)}
    if not isinstance(value, dict):
        return None
    if path in value:
        return value[path]
    head, _, rest = path.partition(".")
    for wanted, inner in ((path, ""), (head, rest)):
        for name in value:
            if plain_name(str(name)) == plain_name(wanted):
                return lookup(value[name], inner) if inner else value[name]
    return None


def structured(value: Any) -> Any:
    """A list or object that was saved as text, in JSON or by Python. The interval "[1, 2]" is not one."""
    if isinstance(value, str) and _LISTED.match(value) and len(value) < _MAX_LISTED:
        with suppress(ValueError, RecursionError):
            return json.loads(value)
        # NumPy prints lists without commas, and Python would read ['1' '2'] as ['12'].
        with (
            suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError),
            warnings.catch_warnings(action="ignore"),
        ):
            parsed = ast.literal_eval(re.sub(r"""(?<=[^\s,\[]['"}])\s+(?=['"{])""", ", ", value))
            return parsed if isinstance(parsed, list | dict) else value
    return value


def as_text(value: Any) -> str:
    """A scalar as a person would write it: 51.0 is "51", 1e-7 is "0.0000001", and a missing value is empty."""
    if isinstance(value, bytes):
        value = value.decode("utf-8", "replace")
    if isinstance(value, str):
        text: str = value
        if not text.isascii():
            text = unicodedata.normalize("NFC", _SURROGATE.sub("\ufffd", text)).strip("\ufeff\u200b")
        return text.replace("\r\n", "\n").strip()
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float | Decimal):
        number = Decimal(str(value))
        if number.is_finite() and abs(number.adjusted()) < _MAX_EXPONENT:
            digits = f"{number:f}"
            return "0" if not number else digits.rstrip("0").rstrip(".") if "." in digits else digits
    return str(value)


def as_inline(value: Any) -> str:
    """Any value as text within a sentence. A list or an object is JSON."""
    return json.dumps(jsonable(value), ensure_ascii=False) if isinstance(value, list | dict) else as_text(value)


def as_lines(value: Any, *, table: bool = False) -> str:
    """Any value as text: an item or a key a line. A table's cells are parted by bars."""
    if isinstance(value, dict):
        return "\n".join(f"{name}: {as_lines(each, table=table)}" for name, each in value.items() if each is not None)
    if not isinstance(value, list):
        return as_text(value)
    if table and all(isinstance(row, list) for row in value):
        return "\n".join(" | ".join(map(as_text, row)) for row in value)
    return "\n".join(as_text(jsonable(each) if isinstance(each, list | dict) else each) for each in value)


def is_content(value: Any) -> bool:
    """Whether it is more than a number, a name or a link."""
    if isinstance(value, str):
        return not re.fullmatch(r"[\w./:#?%@-]*", value.strip(), re.ASCII)
    return isinstance(value, list | dict) and bool(value)


def as_json(value: Any) -> str:
    return json.dumps(jsonable(value))


def jsonable(value: Any, *, nulls: bool = True) -> Any:
    """Without `nulls`, the keys go that Parquet adds to give every row's object the same ones."""
    if isinstance(value, dict):
        return {str(name): jsonable(each, nulls=nulls) for name, each in value.items() if nulls or each is not None}
    if isinstance(value, list | tuple):
        return [jsonable(each, nulls=nulls) for each in value]
    if isinstance(value, float | Decimal):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, bytes):  # images and the like
        return None
    return value if value is None or isinstance(value, str | int) else str(value)
