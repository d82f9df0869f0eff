"""Scanning of nested brackets, in one pass."""

import re

_BRACKET = re.compile(r"\\.|[{}()]", re.DOTALL)
_OPENING, _CLOSING = "([{", ")]}"


def closing(text: str, opening: int, pair: str = "{}") -> int | None:
    """The index of the bracket that closes the one at `opening`. Escaped ones do not count."""
    depth = 0
    for token in _BRACKET.finditer(text, opening):
        depth += (token[0] == pair[0]) - (token[0] == pair[1])
        if depth == 0:
            return token.start()
    return None


def depths(text: str) -> list[int]:
    """How many brackets enclose each character. Any kind closes any other, as in `[2, 6)`."""
    result, depth = [], 0
    for char in text:
        depth -= char in _CLOSING
        result.append(depth)
        depth += char in _OPENING
    return result


def split_outside(text: str, separator: re.Pattern[str]) -> list[str]:
    """Splits at the separators that no bracket encloses."""
    matches = list(separator.finditer(text))
    depth = depths(text) if matches else []
    parts, start = [], 0
    for match in matches:
        if depth[match.start()] == 0:
            parts.append(text[start : match.start()].strip())
            start = match.end()
    return [*parts, text[start:].strip()]


def enclosed(text: str) -> bool:
    """Whether one pair of brackets holds the whole text: true of `(a+b)`, but not of `(a)+(b)`."""
    if len(text) < 2 or text[0] not in _OPENING or text[-1] not in _CLOSING:
        return False
    *inside, last = depths(text)[1:]
    return last == 0 and all(inside)
