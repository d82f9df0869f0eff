"""Values on their way between a program and its tests. Only data travels, so a program cannot bring its own `==`."""

from __future__ import annotations

import builtins
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_COLLECTIONS = (list, tuple, set, frozenset)
_BY_ARGUMENTS: dict[str, Callable[[Any], list[Any]]] = {
    "builtins.complex": lambda value: [value.real, value.imag],
    "builtins.range": lambda value: [value.start, value.stop, value.step],
    "builtins.bytes": lambda value: [list(value)],
    "builtins.bytearray": lambda value: [list(value)],
    "collections.deque": lambda value: [list(value)],
    "decimal.Decimal": lambda value: [str(value)],
    "fractions.Fraction": lambda value: [value.numerator, value.denominator],
    "datetime.date": lambda value: list(value.timetuple()[:3]),
    "datetime.datetime": lambda value: [*value.timetuple()[:6], value.microsecond],
    "datetime.timedelta": lambda value: [value.days, value.seconds, value.microseconds],
    "numpy.array": lambda value: [value.tolist()],
}


def packed(value: Any, other: Callable[[Any], Any]) -> Any:
    """As JSON. `other` describes an object that is no plain data."""
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, dict):
        return ["dict", [packed(item, other) for item in value.items()]]
    for kind in _COLLECTIONS:
        if isinstance(value, kind):
            return [kind.__name__, [packed(item, other) for item in value]]
    if "numpy" in sys.modules and isinstance(value, sys.modules["numpy"].generic):
        return packed(value.item(), other)
    name = f"{type(value).__module__}.{type(value).__name__}".replace("ndarray", "array")
    if name in _BY_ARGUMENTS:
        return [name, [packed(item, other) for item in _BY_ARGUMENTS[name](value)]]
    return {"object": other(value)}


def unpacked(data: Any, other: Callable[[Any], Any]) -> Any:
    if isinstance(data, dict):
        return other(data["object"])
    if not isinstance(data, list):
        return data
    kind, items = data[0], [unpacked(item, other) for item in data[1]]
    if kind in ("dict", "list", "tuple", "set", "frozenset"):
        return getattr(builtins, kind)(items)
    if kind not in _BY_ARGUMENTS:
        raise ValueError(kind)
    module, name = kind.split(".")
    return getattr(__import__(module), name)(*items)
