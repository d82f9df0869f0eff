"""Reads an answer's shape: a single value, or a list, tuple, interval, union or matrix of them."""

import re
from dataclasses import dataclass, replace

from sgpo_core.rewards.math.brackets import depths, enclosed, split_outside
from sgpo_core.rewards.math.inequalities import as_intervals
from sgpo_core.rewards.math.notation import squeeze, unquote
from sgpo_core.rewards.math.units import split_unit

MAX_DEPTH = 20


@dataclass(frozen=True)
class Value:
    text: str
    """Tidy, and without its name or unit."""
    unit: str = ""
    name: str = ""
    """What it was said to equal, as in `x = 9`."""


@dataclass(frozen=True)
class Group:
    kind: str
    """One of "list", "set", "union", "matrix", or the pair of brackets around a tuple or an interval."""
    items: tuple["Value | Group", ...]
    name: str = ""


Shape = Value | Group

_COMMA = re.compile(r"(?:, ?)?(?<![\w\\“])(?:and|or)\b|[,;]")
_EQUALS = re.compile(r"(?<![<>!])=|\\in(?![a-zA-Z])")
_APPROX = re.compile(r"\\approx")
_UNION = re.compile(r"\\cup(?![a-zA-Z])|(?<=[)\]]) ?U ?(?=[(\[])")
_THOUSANDS = re.compile(r"(?<![\d.])(?<!\d,)[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)")
_E_NOTATION = re.compile(r"(?<![\w.])(\d+(?:\.\d+)?|\.\d+)(?:| “)[eE](?:|” ?)([+-]?\d+)(?![\w.^])")
_SPACED_NUMBERS = re.compile(r"-?[\d.]+(?: [\d.]+)+")
_MATRIX = re.compile(r"[(\[]? ?\\begin\{([pb]?matrix|array)\}(?:\{[lcr| ]+\})?(.*?)\\end\{\1\} ?[)\]]?")
_LETTER = r"(?:[a-zA-Z]|\\(?!pi|infty)[a-zA-Z]+)(?:_\{[^{}]*\})?'*"
_NAME = re.compile(
    rf"{_LETTER}(?:\^\{{-1\}})?(?:\([^()]*\))?|(?:m?\\[a-z]+ ?)?\{{?[A-Z]{{1,4}}\}}?|[a-zA-Z][a-z]{{2,}}"
    rf"|\({_LETTER}(?:,{_LETTER})+\)|\\(?:sin|cos|tan|cot|sec|csc|vec|hat|bar) ?\{{?{_LETTER}\}}?"
)
_UNKNOWN = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]|\\(?:alpha|beta|theta|lambda|phi)")


def read(text: str, *, thousands: bool = True) -> Shape:
    """Reads tidy text. With `thousands`, 4,250 is one number wherever it can be."""
    if max(depths(text), default=0) > MAX_DEPTH:
        return Value(text)
    text = _E_NOTATION.sub(r"\1\\cdot10^{\2}", text)
    return _read(_join_thousands(text) if thousands else text)


def _join_thousands(text: str) -> str:
    def join(number: re.Match[str]) -> str:
        before = text[: number.start()]
        bracketed = len(re.findall(r"[(\[]|\\\{", before)) > len(re.findall(r"[)\]]|\\\}", before))
        # [0,100] and (1,100) are pairs, unless other commas are set apart by spaces.
        return number[0] if bracketed and ", " not in text else number[0].replace(",", "")

    return _THOUSANDS.sub(join, text)


def _read(text: str) -> Shape:
    text = as_intervals(text) or text
    parts = text.split() if _SPACED_NUMBERS.fullmatch(text) else _split_list(text)
    items = [_read_named(choice) for part in parts for choice in _both_signs(part)]
    if len(items) == 1:
        return items[0]
    if re.search(r"\bor\b", text) and all(isinstance(item, Group) and "\\infty" in text for item in items):
        return Group("union", tuple(items))
    return Group("list", tuple(items))


def _split_list(text: str) -> list[str]:
    return [text] if "\\begin" in text else [part for part in split_outside(text, _COMMA) if part] or [text]


def _both_signs(text: str) -> list[str]:
    signs = re.split(r"(\\pm|\\mp)(?![a-zA-Z])", text)
    # A set expands its own items.
    if len(signs) == 1 or "\\{" in text:
        return [text]
    upper, lower = {"\\pm": "+", "\\mp": "-"}, {"\\pm": "-", "\\mp": "+"}
    return ["".join(choice.get(piece, piece) for piece in signs).strip() for choice in (upper, lower)]


def _read_named(text: str) -> Shape:
    # In "x = 1/3 ≈ 0.33" the exact side is the answer. In "x ≈ 0.33" there is no other.
    exact, *rounded = split_outside(text, _APPROX)
    if rounded:
        text = f"{exact}={rounded[0]}" if not exact or _is_name(exact) else exact
    first, *rest = split_outside(text, _EQUALS)
    if rest and rest[-1] and _is_name(first):
        return replace(_read_bare(rest[-1]), name=squeeze(first))
    # "3 + 4 = 7" is a worked sum. With an unknown on the left it is an equation, and stays whole.
    if rest and rest[-1] and not _UNKNOWN.search(re.sub("“[^”]*”", "", first)):
        return _read_bare(rest[-1])
    return _read_bare(text)


def _is_name(text: str) -> bool:
    return bool(_NAME.fullmatch(squeeze(text)) or re.fullmatch(r"“[^”]+”|[a-zA-Z]{3,}(?: [a-zA-Z]+)+", text))


def _read_bare(text: str) -> Shape:
    if len(parts := split_outside(text, _UNION)) > 1:
        return Group("union", tuple(map(_read_bare, parts)))
    if (matrix := _MATRIX.fullmatch(text)) and "\\begin" not in matrix[2]:
        rows = [[_read(cell.strip()) for cell in row.split("&")] for row in matrix[2].strip(" ;").split(";")]
        if len(rows) == 1 or all(len(row) == 1 for row in rows):
            return Group("matrix", tuple(cell for row in rows for cell in row))
        return Group("matrix", tuple(Group("matrix", tuple(row)) for row in rows))
    if text.startswith("\\{") and text.endswith("\\}") and enclosed(text[1:]):
        return _read_set(text[2:-2].strip())
    if enclosed(text):
        inside, kind = text[1:-1].strip(), text[0] + text[-1]
        parts = _split_list(inside)
        if kind == "{}" and len(parts) > 1:
            return _read_set(inside)
        if len(parts) > 1:
            return Group(kind, tuple(map(_read, parts)))
        if kind in ("()", "{}") and inside:
            return _read(inside)
    value, unit = split_unit(text)
    return Value(value, unit)


def _read_set(inside: str) -> Shape:
    condition = re.fullmatch(r"[a-z] ?(?:\\in ?\(-\\infty,\\infty\))? ?[|:](.+)", unquote(inside))
    if condition and (intervals := as_intervals(condition[1])):
        return replace(_read(intervals), name="")
    shape = _read(inside) if inside else Group("list", ())
    return Group("set", shape.items if isinstance(shape, Group) and shape.kind == "list" else (shape,))
