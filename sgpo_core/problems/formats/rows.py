"""What every reader takes and gives, and the limits that they all keep."""

import pickle
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import xxhash

from sgpo_core.config.data import Source
from sgpo_core.problems.columns import Layout
from sgpo_core.problems.sources.splits import choose_split

MAX_ROW_SIZE, MAX_ROW_SIZE_WITH_TESTS = 8 << 20, 512 << 20
ROW_LIMIT = ContextVar("ROW_LIMIT", default=MAX_ROW_SIZE)
MAX_DEPTH = 32
# For formats that cannot be read a row at a time.
MAX_DOCUMENT_SIZE = 512 << 20

TOO_DEEP = f"the row is nested deeper than the limit of {MAX_DEPTH} levels."

Values = dict[str, Any]
# A row's number and its values. A reader may give None for a row that repeats an earlier one.
Row = tuple[int, Values | None]


class Malformed(Exception):
    """A fault in a file, raised where its name is not known."""

    def __init__(self, message: str, number: int | None = None, unit: str = "line") -> None:
        super().__init__(message)
        self.place = f"{unit} {number}" if number else None


@dataclass
class Request:
    """What a reader is told about the rows wanted, and what it reports back."""

    source: Source
    layout: Callable[[tuple[str, ...]], Layout]
    notes: list[str] = field(default_factory=list)
    unit: str = "line"
    """What the rows' numbers count."""
    decimal_comma: bool = False
    """Whether the file was saved where a half is written 0,5."""
    has_splits: bool = False
    shared: Values = field(default_factory=dict)
    """What a document holds beside its list of rows."""

    def choose(self, splits: list[str]) -> str:
        """Which of the sheets or tables within one file to read."""
        self.has_splits = True
        return choose_split(splits, self.source, self.notes)


class Repeats(set[int]):
    """The digests of the rows so far."""

    def is_new(self, digest: int) -> bool:
        new = digest not in self
        self.add(digest)
        return new


def digest_of(values: Values, layout: Layout) -> int:
    # Pickling is the quickest way to bytes that stand for nested values. Nothing is ever unpickled.
    return xxhash.xxh3_128_intdigest(pickle.dumps([layout.compared, *map(values.get, layout.compared)]))


def too_large() -> str:
    return f"the row is larger than the limit of {ROW_LIMIT.get() >> 20} MiB."


def unclear_comma(cell: str, number: int, request: Request) -> Malformed:
    return Malformed(
        f"the file does not show whether {cell} is written with a decimal comma. Write a decimal as 7.5, thousands as "
        "1250 and a list as 7, 5. Or set data.decimal_comma to true or false.",
        number,
        request.unit,
    )


def check_limits(values: Values) -> None:
    size = 0
    level: list[Any] = [values]
    for _ in range(MAX_DEPTH + 1):
        size += sum(len(each) if isinstance(each, str | bytes) else 1 for each in level)
        if size > ROW_LIMIT.get():
            raise Malformed(too_large())
        nested = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        if not (level := [inner for each in nested for inner in each]):
            return
    raise Malformed(TOO_DEEP)
