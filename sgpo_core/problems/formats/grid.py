"""From lines of cells to rows, for delimited text and for sheets."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from sgpo_core.problems.formats.rows import Malformed, Request, Row

# How far down the header may be, under titles and notes.
HEADER_SEARCH = 50

Line = tuple[int, Sequence[Any]]


def names_in(cells: Sequence[Any]) -> list[str]:
    return ["" if cell is None else str(cell).strip() for cell in cells]


def find_header(top: Sequence[Line], request: Request) -> tuple[int, int]:
    """The score and the index of the line that looks most like a header: the first, or else the widest."""
    ranks = [
        (request.layout(tuple(names)).score, min(2, sum(map(bool, names))), -index)
        for index, names in enumerate(names_in(cells) for _, cells in top)
    ]
    score, _, index = max(ranks, default=(0, 0, 0))
    return score, -index


def grid_rows(header: Line, body: Iterable[Line], request: Request, *, ragged: bool) -> Iterator[Row]:
    """`ragged` allows cells beyond the header. In text they mean a stray delimiter, which shifts the columns."""
    names = names_in(header[1])
    while names and not names[-1]:
        names.pop()
    used = request.layout(tuple(names)).used
    if twice := [name for name in used if names.count(name) > 1]:
        raise Malformed(f"two columns named {twice[0]!r} compete. Rename one.", header[0], request.unit)
    needed = max(map(names.index, used), default=0) + 1
    keys = [name or f"column {index}" for index, name in enumerate(names, 1)]
    width = 0
    for number, cells in body:
        texts = names_in(cells)
        # Exports repeat the header on each page, and so do files joined with `cat`.
        if not any(texts) or texts[: len(names)] == names:
            continue
        # Some exports end every row with a delimiter. On one row alone, it is a sign of a shift.
        width = width or max(len(header[1]), len(cells))
        if not ragged and (any(texts[len(names) :]) or not needed <= len(cells) <= width):
            counts = f"the header has {len(names)} cells, and this row has {len(cells)}, from {texts[0][:20]!r} on."
            raise Malformed(f"{counts} Put quotes around a cell that holds the delimiter or a line break.", number)
        yield number, dict.fromkeys(keys) | dict(zip(keys, cells, strict=False))
