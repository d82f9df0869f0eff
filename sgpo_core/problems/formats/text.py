"""From bytes to lines of text."""

import codecs
import io
import re
from collections.abc import Iterator
from typing import IO

from sgpo_core.problems.formats.rows import MAX_ROW_SIZE, TOO_LARGE, Malformed

_READ = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
# chardet cannot tell code pages apart by a few words among formulas, so Windows-1252 is the only one it is offered.
# Text in another is refused where it comes out as no Western language is written.
_NOT_WESTERN = re.compile(
    r"[À-ÖØ-öø-ÿ][¡-ÿ]{3}|[¡-ÿ]{3}[À-ÖØ-öø-ÿ]|\b(?![ÞþÇçÜü]|.ð|(.)\1)[À-ÖØ-öø-ÿ]{2,3}\b"  # words of accents alone
    r"|[a-z]{2}[À-ÖØ-ÞŽŠŒŸ]|[a-z][ˆ‡†‰ƒ„‚][a-z]"  # Mac Roman: "JanetÕs"
    r"|‚[¡-ÿ](?![a-zß-ÿ‘])|ƒ[^\s(]ƒ|\ufffd"  # Shift-JIS: "‚Æ"
    r"|(?<![A-Z])(?:[ÂÃÎÏ]|â[€ˆ‰‚†])[^\0-\x7fÀ-ÿ]|(?:[ã-ï][^\0-\x7fÀ-ÿ]{2}){2}"  # damaged UTF-8: "Ã©"
)
_ADVICE = "Save it as UTF-8, or name its encoding with data.encoding, such as cp1251 or gbk."
_BLOCK = 1 << 17
_UNDECODED = re.compile("\udcff")

# Bad bytes become marks, so that the error can name their line.
codecs.register_error("sgpo-mark", lambda error: ("\udcff", getattr(error, "end", 0)))


def decoded(stream: IO[bytes], notes: list[str], encoding: str | None = None) -> IO[str]:
    """The stream as text, with every kind of line end read as a newline."""
    if not encoding and (sample := next(_beyond_ascii(stream), b"")):
        import chardet

        encoding = chardet.detect(sample, include_encodings=_READ, compat_names=False)["encoding"]
        if encoding == "cp1252":
            if any(_NOT_WESTERN.search(each.decode("cp1252", "replace")) for each in _beyond_ascii(stream)):
                encoding = None  # `lines` then names the first line that is not UTF-8
            shown = re.findall(r"[^\0-\x7f].{0,30}|$", sample.decode("cp1252", "replace"))[0].strip()
            notes.append(
                f"The text is not UTF-8, and was read as Windows-1252. Set data.encoding if {shown!r} is wrong."
            )
    stream.seek(0)
    return io.TextIOWrapper(stream, encoding=encoding or "utf-8", errors="sgpo-mark")


def lines(text: IO[str]) -> Iterator[str]:
    """Split at newlines only: form feeds and U+2028 occur inside problems."""
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_SIZE + 1), ""), 1):
        if len(line) > MAX_ROW_SIZE:
            raise Malformed(TOO_LARGE, number)
        # Files joined with `cat` have a byte-order mark at each seam.
        yield line if line.isascii() else checked(line, number).lstrip("\ufeff")


def checked(text: str, first_line: int = 1) -> str:
    if found := _UNDECODED.search(text):
        line = first_line + text.count("\n", 0, found.start())
        raise Malformed(f"these bytes are in another encoding, or damaged. {_ADVICE}", line)
    return text


def _beyond_ascii(stream: IO[bytes]) -> Iterator[bytes]:
    """The blocks that say something about the encoding, each with the rest of its last character."""
    stream.seek(0)
    for block in iter(lambda: stream.read(_BLOCK), b""):
        if not block.isascii() or 0 in block:
            yield block + stream.read(4)
