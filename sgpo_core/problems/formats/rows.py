"""What every reader takes and gives, and the limits that they all keep."""

import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import xxhash

from sgpo_core.config.data import Source
from sgpo_core.problems.sources.splits import choose_split

MAX_ROW_SIZE = 8 << 20
MAX_DEPTH = 32
# For formats that cannot be read a row at a time.
MAX_DOCUMENT_SIZE = 512 << 20

TOO_LARGE = f"the row is larger than the limit of {MAX_ROW_SIZE >> 20} MiB."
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
    used_columns: Callable[[Sequence[str]], Sequence[str]]
    """Of these columns, the ones that reading looks at."""
    compared_columns: Callable[[Sequence[str]], Sequence[str]]
    """The ones in which a row has to equal an earlier one, to be a repeat."""
    header_score: Callable[[Sequence[str]], int]
    """How many of a problem column and an answer column these names have: 0, 1 or 2."""
    notes: list[str] = field(default_factory=list)
    unit: str = "line"
    """What the rows' numbers count."""
    decimal_comma: bool = False
    """Whether the file writes a half as 0,5."""
    has_splits: bool = False

    def choose(self, splits: list[str]) -> str:
        """Which of the sheets or tables within one file to read."""
        self.has_splits = True
        return choose_split(splits, self.source, self.notes)


class Repeats:
    """Remembers rows by a digest of the columns that matter."""

    def __init__(self) -> None:
        self._digests: set[int] = set()

    def seen(self, values: Values, used: Sequence[str]) -> bool:
        # Pickling is the quickest way to bytes that stand for nested values. Nothing is ever unpickled.
        digest = xxhash.xxh3_128_intdigest(pickle.dumps([used, *map(values.get, used)]))
        if digest in self._digests:
            return True
        self._digests.add(digest)
        return False


def check_limits(values: Values) -> None:
    size = 0
    level: list[Any] = [values]
    for _ in range(MAX_DEPTH + 1):
        size += sum(len(each) if isinstance(each, str | bytes) else 1 for each in level)
        if size > MAX_ROW_SIZE:
            raise Malformed(TOO_LARGE)
        nested = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        if not (level := [inner for each in nested for inner in each]):
            return
    raise Malformed(TOO_DEEP)
