"""Rows from files. The format is told from the content, so a file's name does not change what is read."""

import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

from sgpo_core.errors import InputError
from sgpo_core.problems.formats.delimited import delimited_rows
from sgpo_core.problems.formats.json_rows import json_rows
from sgpo_core.problems.formats.rows import MAX_DOCUMENT_SIZE, Malformed, Request, Row
from sgpo_core.problems.formats.text import ADVICE, decoded

_UNREADABLE = {
    b"\xd0\xcf\x11\xe0": "an old or password-protected Excel file. Save it as a plain xlsx",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the data with `git lfs pull`",
    b"%PDF": "a PDF",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip",
    b"\xfd7zXZ": "compressed with xz. Unpack it, or use gzip",
    b"BZh9": "compressed with bzip2. Unpack it, or use gzip",
}


@contextmanager
def reading(file: Path | str) -> Iterator[None]:
    """Name the file in whatever goes wrong with it."""
    try:
        yield
    except Malformed as error:
        raise InputError(f"{file}{f', {error.place}' if error.place else ''}: {error}") from error
    except UnicodeError as error:
        raise InputError(f"Cannot read {file}: {error}. Check data.encoding.") from error
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {file}: {getattr(error, 'strerror', None) or error}") from error


def read_rows(file: Path, request: Request) -> Iterator[Row]:
    with file.open("rb") as raw:
        packed = raw.peek(2).startswith(b"\x1f\x8b")
        stream = cast(IO[bytes], gzip.GzipFile(fileobj=raw)) if packed else raw
        start = stream.read(32)
        stream.seek(0)
        for magic, what in _UNREADABLE.items():
            if start.startswith(magic):
                raise Malformed(f"this is {what}.")
        if start.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff", b"PK\x03\x04")):
            yield from _binary_rows(_unpacked(stream) if packed else stream, start, request)
            return
        text = decoded(stream, request.source.encoding)
        opening = text.read(4096).lstrip("\ufeff \t\r\n")
        text.seek(0)
        if "\0" in opening[:32]:
            raise Malformed(f"this is no xlsx, Parquet or Arrow file, and cannot be read as text. {ADVICE}", 1)
        suffixes = {suffix.lower() for suffix in file.suffixes[-2 if packed else -1 :]}
        # A table's title may start with a bracket, and broken JSON may start with anything.
        if opening.startswith('{"') or suffixes & {".json", ".jsonl", ".ndjson"}:
            yield from json_rows(text, request)
        elif suffixes & {".parquet", ".xlsx"}:
            raise Malformed("this is not the format that its name says. Is it damaged, or a renamed text file?")
        elif opening.startswith(("{", "[")) and not suffixes & {".csv", ".tsv"}:
            yield from json_rows(text, request)
        else:
            yield from delimited_rows(text, request)


def _binary_rows(stream: IO[bytes], start: bytes, request: Request) -> Iterator[Row]:
    # Imported here, since pyarrow and openpyxl are slow to load.
    if start.startswith(b"PK"):
        from sgpo_core.problems.formats.workbook import workbook_rows

        return workbook_rows(stream, request)
    from sgpo_core.problems.formats.columnar import columnar_rows

    return columnar_rows(stream, start, request)


def _unpacked(stream: IO[bytes]) -> IO[bytes]:
    """These formats are read from their end, which gzip cannot do."""
    content = stream.read(MAX_DOCUMENT_SIZE + 1)
    if len(content) > MAX_DOCUMENT_SIZE:
        raise Malformed(f"it unpacks to more than the limit of {MAX_DOCUMENT_SIZE >> 20} MiB. Unpack it first.")
    return io.BytesIO(content)
