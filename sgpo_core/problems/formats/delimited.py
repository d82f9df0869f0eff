"""CSV and TSV. Every cell stays text, so "025" and long integers are read as written."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import IO

from sgpo_core.problems.formats.grid import HEADER_SEARCH, Line, find_header, grid_rows
from sgpo_core.problems.formats.rows import ROW_LIMIT, Malformed, Request, Row, too_large, unclear_comma
from sgpo_core.problems.formats.text import lines

# A decimal point, or commas that can only separate thousands or a list's items.
_NOT_DECIMAL_COMMA = re.compile(r"-?[\d,]+\.(?:\d{1,2}|\d{4,})|-?0\.\d+|-?\d+(?:,-?\d+){2,}|-?\d+,-\d+")
_DECIMAL_COMMA = re.compile(r"-?[\d.]+,(?:\d{1,2}|\d{4,})|-?0,\d+")
_EITHER = re.compile(r"-?\d{1,3},\d{3}")
# A spreadsheet would run a text that begins so. `sgpo export` puts an apostrophe before it, and reading takes that off.
FORMULA = r"'*(?:\s*[=@+]|\s*-[\d.]*[^\d.]|[\t\r])"
_APOSTROPHE = re.compile(f"^'(?={FORMULA})")
_OF_AN_EXPORT = {"problem_id", "problem", "answer", "data_source"}


def delimited_rows(text: IO[str], request: Request) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), ROW_LIMIT.get()))
    # The header is looked for a line at a time, so that a quote in a title cannot swallow it.
    top = list(islice(lines(text), HEADER_SEARCH))
    if not any(map(str.strip, top)):
        return
    candidates = []
    for delimiter in ",\t;|":
        split = [
            (number, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
            for number, line in enumerate(top, 1)
        ]
        score, index = find_header(split, request)
        candidates.append((score, len(split[index][1]), delimiter, split[index]))
    _, _, delimiter, header = max(candidates, key=lambda candidate: candidate[:2])

    def body(quoted: bool) -> Iterator[Line]:
        text.seek(0)
        # A space after a comma is typed by hand, and shows in the header too.
        spaced = f"{delimiter} " in top[header[0] - 1]
        found = _records(islice(lines(text), header[0], None), header[0], delimiter, quoted=quoted, spaced=spaced)
        if _OF_AN_EXPORT.issubset(header[1]):
            return ((number, [_APOSTROPHE.sub("", cell) for cell in cells]) for number, cells in found)
        return found

    # Spreadsheets quote a TSV's cells, and scripts do not: there, a quote is only a character.
    quoted = delimiter != "\t" or _is_well_quoted(body(True)) or not _is_even(body(False), len(header[1]))
    if delimiter == ";":
        request.decimal_comma = _has_decimal_commas(grid_rows(header, body(quoted), request, ragged=False), request)
    yield from grid_rows(header, body(quoted), request, ragged=False)


def _records(source: Iterator[str], offset: int, delimiter: str, *, quoted: bool, spaced: bool) -> Iterator[Line]:
    quoting = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(source, delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=spaced)  # type: ignore[arg-type, unused-ignore]
    start = offset + 1
    try:
        for cells in reader:
            yield start, cells
            start = offset + reader.line_num + 1
    except csv.Error as error:
        quotes = f'a quoted cell does not end properly ({error}). A quote inside one is written "".'
        raise Malformed(too_large() if "field limit" in str(error) else quotes, start) from error


def _is_well_quoted(records: Iterator[Line]) -> bool:
    with suppress(Malformed):
        return all(number for number, _ in records)
    return False


def _is_even(records: Iterator[Line], width: int) -> bool:
    return all(len(cells) in (0, width) for _, cells in records)


def _has_decimal_commas(rows: Iterator[Row], request: Request) -> bool:
    """Spreadsheets save with semicolons where the comma is the decimal sign. One 0.5 shows that this one did not."""
    if request.source.decimal_comma is not None:
        return request.source.decimal_comma
    has_commas, unclear = False, None
    for number, values in rows:
        for cell in filter(None, map((values or {}).get, request.layout(tuple(values or ())).used)):
            if _NOT_DECIMAL_COMMA.fullmatch(cell := cell.strip()):
                return False
            if _DECIMAL_COMMA.fullmatch(cell):
                has_commas = True
            elif _EITHER.fullmatch(cell):
                unclear = unclear or unclear_comma(cell, number, request)
    if unclear and not has_commas:
        raise unclear
    return has_commas
