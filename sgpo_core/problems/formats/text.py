"""Text files in the encodings that editors and spreadsheets save."""

import codecs
import io
import re
from collections.abc import Iterator
from typing import IO

from sgpo_core.problems.formats.rows import MAX_ROW_SIZE, TOO_LARGE, Malformed

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_UNDECODED = re.compile("[\udc00-\udcff]")
# What other code pages look like when read as Windows-1252: whole words of accents, or "JanetÕs" and "cafŽ".
_NOT_WESTERN = re.compile(r"[À-ÖØ-öø-ÿ][¡-ÿ]{3}|[¡-ÿ]{3}[À-ÖØ-öø-ÿ]|[a-z]{2}[À-ÖØ-ÞŽŠŒŸ]|[a-z][ˆ‡†‰ƒ„‚][a-z]")

# Bad bytes become marks, so that the error can name their line.
codecs.register_error("sgpo-mark", lambda error: ("\udcff", getattr(error, "end", 0)))


def decoded(stream: IO[bytes], notes: list[str]) -> IO[str]:
    """The stream as text, with every kind of line end read as a newline."""
    encoding = _encoding(stream)
    stream.seek(0)
    if encoding == "cp1252":
        notes.append("The text is not UTF-8, and was read as Windows-1252.")
    return io.TextIOWrapper(stream, encoding=encoding, errors="sgpo-mark")


def lines(text: IO[str]) -> Iterator[str]:
    """Split at newlines only: form feeds and U+2028 occur inside problems."""
    number = 0
    while line := text.readline(MAX_ROW_SIZE + 1):
        number += 1
        if len(line) > MAX_ROW_SIZE:
            raise Malformed(TOO_LARGE, number)
        # Files joined with `cat` have a byte-order mark at each seam.
        yield line if line.isascii() else checked(line, number).lstrip("\ufeff")


def checked(text: str, first_line: int = 1) -> str:
    if found := _UNDECODED.search(text):
        line = first_line + text.count("\n", 0, found.start())
        raise Malformed("these bytes are not text in the file's encoding. Save it as UTF-8.", line)
    return text


def _encoding(stream: IO[bytes]) -> str:
    chunk = stream.read(MAX_ROW_SIZE)
    for mark, encoding in _MARKS.items():
        if chunk.startswith(mark):
            return encoding
    even, odd = chunk[0:64:2].count(0), chunk[1:64:2].count(0)
    if max(even, odd) > 4 + 4 * min(even, odd):
        return "utf-16-be" if even > odd else "utf-16-le"
    if b"\0" in chunk[:64]:
        raise Malformed("this is not a JSON Lines, JSON, Parquet, Arrow, CSV, TSV or xlsx file.")
    # The first bytes beyond ASCII decide. A chunk with no line end is about to be refused anyway.
    line = 1
    while chunk.isascii() and b"\n" in chunk:
        line += chunk.count(b"\n")
        chunk = stream.read(MAX_ROW_SIZE)
    chunk += stream.readline(MAX_ROW_SIZE)
    as_utf8 = chunk.decode("utf-8", "replace")
    bad = as_utf8.count("\ufffd")
    # Mostly valid UTF-8 is damaged UTF-8, and `lines` will say where.
    if bad <= len(as_utf8) - len(as_utf8.encode("ascii", "ignore")) - bad:
        return "utf-8"
    western = chunk.decode("cp1252", "replace")
    if found := _NOT_WESTERN.search(western):
        line += western.count("\n", 0, found.start())
        raise Malformed("the text is not UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.", line)
    return "cp1252"
