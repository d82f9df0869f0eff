"""From bytes to lines of text."""

import codecs
import io
import json
from collections.abc import Iterator
from typing import IO

from sgpo_core.problems.formats.rows import ROW_LIMIT, Malformed, too_large

ADVICE = "Save it as UTF-8, or name its encoding with data.encoding, such as cp1252, cp1250 or gbk."
_MARKED = ("utf-8-sig", "utf-16", "utf-32")
_UNDECODED = "\udcff"

# A decoder works a block ahead, so its own error knows no line. `checked` refuses these marks instead.
codecs.register_error("sgpo-mark", lambda error: (_UNDECODED, getattr(error, "end", 0)))


def decoded(stream: IO[bytes], encoding: str | None = None) -> IO[str]:
    """In the encoding of its byte-order mark, or else `encoding` or UTF-8. Read it through `lines` or `checked`."""
    marked = json.detect_encoding(stream.read(4))
    stream.seek(0)
    return io.TextIOWrapper(stream, marked if marked in _MARKED else encoding or "utf-8", "sgpo-mark")


def lines(text: IO[str]) -> Iterator[str]:
    """Split at line ends only: form feeds and U+2028 occur inside problems."""
    for number, line in enumerate(iter(lambda: text.readline(ROW_LIMIT.get() + 1), ""), 1):
        if len(line) > ROW_LIMIT.get():
            raise Malformed(too_large(), number)
        # Files joined with `cat` have a byte-order mark at each seam.
        yield line if line.isascii() else checked(line, number).lstrip("\ufeff")


def checked(text: str, first_line: int = 1) -> str:
    if (at := text.find(_UNDECODED)) >= 0:
        line = first_line + text.count("\n", 0, at)
        raise Malformed(f"these bytes are in another encoding, or damaged. {ADVICE}", line)
    return text
