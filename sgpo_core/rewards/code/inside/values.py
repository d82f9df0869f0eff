"""Values on their way between a program and its tests. Only data travels, so a program cannot bring its own `==`."""

from __future__ import annotations

import math
import sys
from collections import Counter, OrderedDict, deque, namedtuple

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any

TOLERANCE = 1e-6
_SCALARS = {type(None), bool, int, float, str}
# A subclass comes before its base.
_MUTABLE = {kind.__name__: kind for kind in (list, set, Counter, OrderedDict, dict, deque, bytearray)}
_BY_ARGUMENTS: dict[str, Callable[[Any], list[Any]]] = {
    "builtins.complex": lambda value: [value.real, value.imag],
    "builtins.range": lambda value: [value.start, value.stop, value.step],
    "builtins.bytes": lambda value: [tuple(value)],
    "decimal.Decimal": lambda value: [str(value)],
    "fractions.Fraction": lambda value: [value.numerator, value.denominator],
    "datetime.date": lambda value: list(value.timetuple()[:3]),
    "datetime.datetime": lambda value: [*value.timetuple()[:6], value.microsecond],
    "datetime.timedelta": lambda value: [value.days, value.seconds, value.microseconds],
}


class Side:
    """How one end treats what is no plain data."""

    def handle_of(self, value: Any) -> Any:
        raise NotImplementedError

    def object_of(self, handle: Any) -> Any:
        raise NotImplementedError

    def class_of(self, value: Any) -> Any:
        """Describes the class of an object that travels by its attributes. None sends a handle instead."""
        return None

    def instance_of(self, described: Any) -> Any:
        raise ValueError("a program cannot make an object of the tests")


class Table:
    """The mutable objects that both ends hold, by number.

    Both ends number them alike, so a change reaches the very object that was passed, and cycles survive.
    """

    def __init__(self, side: Side) -> None:
        self._side = side
        self.count = 0
        self._objects: dict[int, Any] = {}
        self._kinds: dict[int, list[Any]] = {}
        self._numbers: dict[int, int] = {}
        self._agreed: dict[int, list[Any]] = {}
        """Each object's items, as they were when the two ends last had the same."""

    def dump(self, value: Any) -> dict[str, Any]:
        """As JSON. Of the objects that the other end has, only those that changed are sent."""
        first, numbers = self.count, list(self._objects)
        packed, contents = self._packed(value), []
        numbers += range(first, self.count)
        # The list grows on the way, so that a long chain of objects needs no recursion.
        for number in numbers:
            count, items = self.count, self._contents(number)
            numbers += range(count, self.count)
            if items != self._agreed.get(number):
                self._agreed[number] = items
                contents.append([number, items])
        kinds = [self._kinds[number] for number in range(first, self.count)]
        # Or each call would look through the arguments of all calls before it. The two references are our own.
        gone = [self._forget(number) for number in numbers if sys.getrefcount(self._objects[number]) <= 2]
        return {"value": packed, "kinds": kinds, "contents": contents, "gone": gone}

    def holds(self, value: Any) -> bool:
        return id(value) in self._numbers

    def changes_arguments(self, message: dict[str, Any]) -> bool:
        return any(number < self.count for number, _ in message["contents"])

    def load(self, message: dict[str, Any]) -> Any:
        for kind in message["kinds"]:
            self._add(self._empty(*kind), kind)
        # Instances come first, since a set may need their attributes to hash them.
        for number, items in sorted(message["contents"], key=lambda own: self._kinds[own[0]][0] != "instance"):
            _fill(self._objects[number], self._kinds[number][0], self._all_unpacked(items))
            self._agreed[number] = self._contents(number)
        value = self._unpacked(message["value"])
        for number in message["gone"]:
            self._forget(number)
        return value

    def _add(self, value: Any, kind: list[Any]) -> None:
        self._numbers[id(value)], self._objects[self.count], self._kinds[self.count] = self.count, value, kind
        self.count += 1

    def _forget(self, number: int) -> int:
        del self._numbers[id(self._objects.pop(number))], self._kinds[number], self._agreed[number]
        return number

    def _contents(self, number: int) -> list[Any]:
        return self._all_packed(_items(self._objects[number], self._kinds[number][0]))

    def _all_packed(self, items: Iterable[Any]) -> list[Any]:
        items = list(items)
        return items if _SCALARS.issuperset(map(type, items)) else [self._packed(item) for item in items]

    def _all_unpacked(self, items: list[Any]) -> list[Any]:
        return items if _SCALARS.issuperset(map(type, items)) else [self._unpacked(item) for item in items]

    def _packed(self, value: Any) -> Any:
        if value is None or isinstance(value, (int, float, str)):
            return value
        if isinstance(value, tuple):
            return ["tuple", self._all_packed(value), getattr(value, "_fields", None)]
        if isinstance(value, frozenset):
            return ["frozenset", self._all_packed(value)]
        if "numpy" in sys.modules and isinstance(value, sys.modules["numpy"].generic):
            return self._packed(value.item())
        if (name := f"{type(value).__module__}.{type(value).__name__}") in _BY_ARGUMENTS:
            return [name, self._all_packed(_BY_ARGUMENTS[name](value))]
        if id(value) not in self._numbers:
            if not (kind := self._kind(value)):
                return ["handle", self._side.handle_of(value)]
            self._add(value, kind)
        return ["object", self._numbers[id(value)]]

    def _unpacked(self, data: Any) -> Any:
        if type(data) in _SCALARS:
            return data
        kind, content = data[:2]
        if kind == "object":
            return self._objects[content]
        if kind == "handle":
            return self._side.object_of(content)
        items = self._all_unpacked(content)
        if kind == "tuple":
            return namedtuple("Tuple", data[2], rename=True)(*items) if data[2] else tuple(items)
        if kind == "frozenset":
            return frozenset(items)
        if kind not in _BY_ARGUMENTS:
            raise ValueError(kind)
        module, name = kind.split(".")
        return getattr(__import__(module), name)(*items)

    def _kind(self, value: Any) -> list[Any] | None:
        for name, kind in _MUTABLE.items():
            if isinstance(value, kind):
                return [name, None]
        if "numpy" in sys.modules and isinstance(value, sys.modules["numpy"].ndarray):
            return ["array", [value.shape, value.dtype.str]]
        return ["instance", described] if (described := self._side.class_of(value)) else None

    def _empty(self, kind: str, described: Any) -> Any:
        if kind == "array":
            return __import__("numpy").zeros(*described)
        return self._side.instance_of(described) if kind == "instance" else _MUTABLE[kind]()


def _items(value: Any, kind: str) -> Iterable[Any]:
    if kind == "array":
        return list(value.ravel().tolist())
    own = vars(value) if kind == "instance" else value
    return [part for item in own.items() for part in item] if isinstance(own, dict) else own


def _fill(value: Any, kind: str, items: list[Any]) -> None:
    if kind == "array":
        value.flat = items
        return
    own = vars(value) if kind == "instance" else value
    own.clear()
    if isinstance(own, dict):
        own.update(dict(zip(items[::2], items[1::2])))  # noqa: B905
    else:
        (own.update if isinstance(own, set) else own.extend)(items)


def is_close(value: float, expected: str) -> bool:
    """Within a millionth. Cents count in any sum, so it must also round to a number that has few decimals."""
    wanted, decimals = float(expected), expected.partition(".")[2]
    is_rounded = decimals.isdigit() and len(decimals) < 6
    if is_rounded and not math.isclose(value, wanted, rel_tol=1e-14, abs_tol=0.5 * 10 ** -len(decimals)):
        return False
    return math.isclose(value, wanted, rel_tol=TOLERANCE, abs_tol=TOLERANCE)


def lineage(kind: type) -> list[list[str]]:
    """An exception's class travels as the names of its bases, from the most general one."""
    return [[own.__module__, own.__name__] for own in reversed(kind.__mro__) if issubclass(own, Exception)]


def raised(error: BaseException) -> dict[str, Any]:
    is_key = isinstance(error, KeyError) and len(error.args) == 1
    return {"raised": lineage(type(error)), "message": str(error.args[0] if is_key else error)}
