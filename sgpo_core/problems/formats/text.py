"""From bytes to lines of text."""

import codecs
import io
import re
from collections.abc import Iterator
from typing import IO

from sgpo_core.problems.formats.rows import ROW_LIMIT, Malformed, too_large

_READ = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
# A few words among formulas cannot tell code pages apart. These are candidates only so that they are refused.
# Mac Roman is none: chardet finds it in one line of twenty that Windows saved.
_REFUSED = ("cp1251", "cp1253", "gb18030", "big5", "cp932", "cp949")
# Below this, chardet is guessing from a stray sign: it finds Korean in "3 µm".
_CONFIDENT = 0.1
_ADVICE = "Save it as UTF-8, or name its encoding with data.encoding, such as cp1251 or gbk."
_BLOCK = 1 << 17
_UNDECODED = re.compile("\udcff")

# Bad bytes become marks, so that the error can name their line.
codecs.register_error("sgpo-mark", lambda error: ("\udcff", getattr(error, "end", 0)))


def decoded(stream: IO[bytes], notes: list[str], encoding: str | None = None) -> IO[str]:
    """The stream as text, with every kind of line end read as a newline."""
    if not encoding and (sample := _sample(stream)):
        import chardet

        found = chardet.detect(sample, include_encodings=_READ + _REFUSED, compat_names=False)
        encoding = found["encoding"]
        if encoding not in _READ:
            # As ASCII, `lines` names the first line that is not.
            encoding = "ascii" if found["confidence"] >= _CONFIDENT else "cp1252"
        if encoding == "cp1252":
            shown = sample.decode(encoding, "replace")[:200]
            notes.append(f"The text was read as Windows-1252. Set data.encoding if {shown!r} is wrong.")
    stream.seek(0)
    return io.TextIOWrapper(stream, encoding=encoding or "utf-8", errors="sgpo-mark")


def lines(text: IO[str]) -> Iterator[str]:
    """Split at newlines only: form feeds and U+2028 occur inside problems."""
    for number, line in enumerate(iter(lambda: text.readline(ROW_LIMIT.get() + 1), ""), 1):
        if len(line) > ROW_LIMIT.get():
            raise Malformed(too_large(), number)
        # Files joined with `cat` have a byte-order mark at each seam.
        yield line if line.isascii() else checked(line, number).lstrip("\ufeff")


def checked(text: str, first_line: int = 1) -> str:
    if found := _UNDECODED.search(text):
        line = first_line + text.count("\n", 0, found.start())
        raise Malformed(f"these bytes are in another encoding, or damaged. {_ADVICE}", line)
    return text


def _sample(stream: IO[bytes]) -> bytes:
    """The first line that is more than ASCII. Later bytes in another encoding are damage, and are refused."""
    block = next((each for each in iter(lambda: stream.read(_BLOCK), b"") if not each.isascii() or 0 in each), b"")
    block += stream.read(4)  # the rest of its last character
    # UTF-16 and UTF-32 have no lines in bytes.
    return block if 0 in block else next((line for line in block.splitlines() if not line.isascii()), b"")
