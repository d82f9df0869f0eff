"""JSON Lines, and JSON documents that hold a table."""

import json
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import IO, Any

from pydantic_core import from_json

from sgpo_core.problems.formats.rows import (
    MAX_DOCUMENT_SIZE,
    ROW_LIMIT,
    TOO_DEEP,
    Malformed,
    Repeats,
    Request,
    Row,
    Values,
    digest_of,
    too_large,
)
from sgpo_core.problems.formats.text import checked, lines

_SPACE = re.compile(r"\s*")


def _object(pairs: list[tuple[str, Any]]) -> Values:
    values = dict(pairs)
    if len(values) < len(pairs):
        for key, value in pairs:
            if values[key] != value:
                raise ValueError(f"the key {key!r} has two values")
    return values


def _integer(digits: str) -> int | Decimal:
    # Python refuses to convert more than 4,300 digits.
    return int(digits) if len(digits) < 4000 else Decimal(digits)


# Decimals keep every digit that was written. `strict=False` allows tabs and form feeds inside strings.
_DECODER = json.JSONDecoder(parse_float=Decimal, parse_int=_integer, object_pairs_hook=_object, strict=False)


def json_rows(text: IO[str], request: Request) -> Iterator[Row]:
    if _is_one_row_a_line(text):
        yield from _line_rows(text, request)
        return
    document = checked(text.read(MAX_DOCUMENT_SIZE + 1)).lstrip("\ufeff")
    if len(document) > MAX_DOCUMENT_SIZE:
        raise Malformed(f"a JSON document is limited to {MAX_DOCUMENT_SIZE >> 20} MiB. Save it as JSON Lines.")
    yield from _document_rows(document, request)


def _line_rows(text: IO[str], request: Request) -> Iterator[Row]:
    repeats = Repeats()
    for number, line in enumerate(lines(text), 1):
        # pydantic's parser is several times quicker, but rounds decimals: it only tells which rows repeat.
        try:
            quick = from_json(line)
        except ValueError:
            quick = None
        if isinstance(quick, dict) and not repeats.is_new(digest_of(quick, request.layout(tuple(quick)))):
            yield number, None
        elif line := line.strip():
            value, end = _decode(line, 0, number)
            if end < len(line):
                raise Malformed(f"not valid JSON: there is more after the row, at column {end + 1}.", number)
            yield number, _row(value, number)


def _is_one_row_a_line(text: IO[str]) -> bool:
    """True if the first line is a whole row and more follows."""
    filled = (line for line in iter(lambda: text.readline(ROW_LIMIT.get() + 1), "") if line.strip("\ufeff \t\n"))
    first, second = next(filled, "").strip("\ufeff \t\n"), next(filled, "")
    text.seek(0)
    return first[:1] + first[-1:] in ("{}", "[]") and second.lstrip("\ufeff \t").startswith(first[0])


def _document_rows(document: str, request: Request) -> Iterator[Row]:
    """An array of rows, objects one after another, or one object that holds the rows."""
    position = _skip(document, 0)
    in_array = document.startswith("[", position)
    if in_array:
        # An array may be all on one line, so its rows go by position.
        request.unit = "row"
        position = _skip(document, position + 1)
    line, counted, rows = 1, 0, 0
    while position < len(document) and not (in_array and document[position] == "]"):
        line += document.count("\n", counted, position)
        rows += 1
        value, end = _decode(document, position, line)
        counted, position = position, _skip(document, end)
        if rows == 1 and not in_array and position == len(document) and isinstance(value, dict):
            request.unit = "row"
            yield from enumerate(_rows_within(value, request), 1)
            return
        if end - counted > ROW_LIMIT.get():
            raise Malformed(too_large(), line)
        yield rows if in_array else line, _row(value, line)
        if in_array and document.startswith(",", position):
            position = _skip(document, position + 1)
        elif in_array and not document.startswith("]", position):
            raise Malformed("not valid JSON: expected ',' or ']' after this row.", line)
    if in_array and document[position:].strip() != "]":
        raise Malformed(
            "not valid JSON: the array does not end where the file does.", document.count("\n", 0, position) + 1
        )


def _rows_within(whole: Values, request: Request) -> list[Values]:
    values = list(whole.values())
    if request.layout(tuple(whole)).score == 2:
        # One row, or columns as lists or as pandas writes them.
        lists = all(isinstance(each, list) and len(each) == len(values[0]) for each in values)
        if lists and not any(isinstance(cell, dict) for each in values for cell in each):
            return [dict(zip(whole, row, strict=True)) for row in zip(*values, strict=True)]
        if all(isinstance(each, dict) and all(map(str.isdigit, each)) for each in values):
            return [{name: column.get(index) for name, column in whole.items()} for index in values[0]]
        return [whole]
    tables = {
        name: rows
        for name, rows in whole.items()
        if isinstance(rows, list) and rows and isinstance(rows[0], dict) and request.layout(tuple(rows[0])).score
    }
    if tables:
        rows = tables[request.choose(list(tables))]
        request.shared = {name: value for name, value in whole.items() if name not in tables}
        return [_with_shared(_row(row, number, "row"), request) for number, row in enumerate(rows, 1)]
    if values and all(isinstance(each, dict) for each in values):
        return _rows_within(values[0], request) if len(values) == 1 else values
    return [whole]


def _with_shared(row: Values, request: Request) -> Values:
    """A passage or options beside the list belong to every row. A title or a version belongs to none."""
    layout = request.layout(tuple(request.shared | row))
    found = (*layout.answer, *(() if layout.joined else layout.problem))
    taken = (name for name in layout.used if name not in found and row.get(name) in (None, ""))
    return row | {name: request.shared[name] for name in taken if name in request.shared}


def _skip(document: str, position: int) -> int:
    space = _SPACE.match(document, position)
    return space.end() if space else position


def _decode(text: str, start: int, line: int) -> tuple[Any, int]:
    try:
        return _DECODER.raw_decode(text, start)
    except json.JSONDecodeError as error:
        at = line + text.count("\n", start, error.pos)
        where = f"column {error.colno}" if at == line else f"line {at}, column {error.colno}"
        hint = " A backslash in JSON is written \\\\." if "escape" in error.msg else ""
        if text.startswith(("```", "#", "//", "/*"), error.pos):
            hint = " Remove the comment or the Markdown fence."
        raise Malformed(f"not valid JSON: {error.msg.removesuffix(' at')} at {where}.{hint}", line) from error
    except RecursionError as error:
        raise Malformed(TOO_DEEP, line) from error
    except (ValueError, ArithmeticError) as error:
        raise Malformed(f"not valid JSON: {error}.", line) from error


def _row(value: Any, number: int, unit: str = "line") -> Values:
    if (
        isinstance(value, list)
        and value
        and all(isinstance(each, dict) and {"role", "from"} & {*each} for each in value)
    ):
        return {"messages": value}
    if not isinstance(value, dict):
        raise Malformed('a row must be a JSON object, such as {"problem": "…", "answer": "…"}.', number, unit)
    return value
