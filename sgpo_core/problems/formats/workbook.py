"""Excel workbooks. Each cell keeps its own type, so a gold that Excel turned into a date can be told."""

import warnings
import zipfile
from collections.abc import Iterator
from itertools import islice
from typing import IO, Any
from xml.etree.ElementTree import ParseError

import openpyxl
from openpyxl.utils.escape import unescape

from sgpo_core.problems.formats.grid import HEADER_SEARCH, Line, find_header, grid_rows
from sgpo_core.problems.formats.rows import MAX_DOCUMENT_SIZE, Malformed, Request, Row


def workbook_rows(stream: IO[bytes], request: Request) -> Iterator[Row]:
    request.unit = "row"
    try:
        with zipfile.ZipFile(stream) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_DOCUMENT_SIZE:
                raise Malformed(f"a workbook is limited to {MAX_DOCUMENT_SIZE >> 20} MiB unpacked. Save it as CSV.")
        with warnings.catch_warnings(action="ignore"):  # about styles, which we do not read
            book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
        wanted = request.source.split
        sheets = {each.title: each for each in book.worksheets if each.sheet_state == "visible" or each.title == wanted}
        headers = {
            title: find_header(list(islice(_lines(sheet), HEADER_SEARCH)), request) for title, sheet in sheets.items()
        }
        # Sheets of notes do not compete with the one that has the problems.
        best = max(score for score, _ in headers.values())
        titles = [title for title, (score, _) in headers.items() if score == best or title == wanted]
        title = request.choose(titles if best or wanted else titles[:1])
        body = islice(_lines(sheets[title]), headers[title][1], None)
        if header := next(body, None):
            yield from grid_rows(header, body, request, ragged=True)
    except (zipfile.BadZipFile, KeyError, ValueError, ParseError) as error:
        raise Malformed(f"this is not a readable xlsx workbook: {error}") from error


def _lines(sheet: Any) -> Iterator[Line]:
    sheet.reset_dimensions()  # some writers record the wrong size, which would cut rows off
    for number, cells in enumerate(sheet.iter_rows(), 1):
        yield number, [_value(cell) for cell in cells]


def _value(cell: Any) -> Any:
    value = cell.value
    if cell.data_type == "e":  # #DIV/0! and its like
        return None
    if isinstance(value, str):
        return unescape(value)
    if type(value) in (int, float):
        # Excel keeps 15 digits. As a float, a longer integer is known to have lost some.
        number = float(f"{value:.15g}")
        if "%" in cell.number_format:
            return f"{number * 100:.12g}%"
        return number if isinstance(value, float) or abs(value) >= 10**15 else value
    return value
