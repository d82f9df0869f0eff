"""Reads an answer's shape: a single value, or a list, tuple, interval, union or matrix of them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from sgpo_core.rewards.math.brackets import depths, enclosed, split_outside
from sgpo_core.rewards.math.domains import Domain, split_domain
from sgpo_core.rewards.math.inequalities import as_intervals
from sgpo_core.rewards.math.names import is_name, split_label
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
    domain: Domain | None = None


@dataclass(frozen=True)
class Group:
    kind: str
    """One of "list", "set", "union", "matrix", or the pair of brackets around a tuple or an interval."""
    items: tuple["Value | Group", ...]
    name: str = ""
    declared: bool = False
    """Whether its order was spelled out, as in `(n, k) = (5, 2)`."""


Shape = Value | Group

_COMMA = re.compile(r"(?:, ?)?(?<![\w\\“])(?:and|or)\b|[,;]")
_EQUALS = re.compile(r"(?<![<>!])=|\\in(?![a-zA-Z])")
_APPROX = re.compile(r"\\approx")
_UNION = re.compile(r"\\cup(?![a-zA-Z])|(?<=[)\]]) ?U ?(?=[(\[])")
_THOUSANDS = re.compile(r"(?<![\d.])(?<!\d,)[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)")
_E_NOTATION = re.compile(r"(?<![\w.])(\d+(?:\.\d+)?|\.\d+)(?:| “)[eE](?:|” ?)([+-]?\d+)(?![\w.^])")
_SPACED_NUMBERS = re.compile(r"-?[\d.]+(?: [\d.]+)+")
_MATRIX = re.compile(r"[(\[]? ?\\begin\{([pb]?matrix|array)\}(?:\{[lcr| ]+\})?(.*?)\\end\{\1\} ?[)\]]?")
_PART_NUMBER = re.compile(r"(?:^|(?<=, ))\(? ?“?(?:[a-e]|i{1,3}|[1-5])”? ?\) +(?=[\w\\“(-])")
_NEXT_LABEL = re.compile(r"(?<=\d) +(?=“[^”]+” ?:)")
_LEADING_DOMAIN = re.compile(r"(?i)^((?:\\forall|“?for (?:all|every|any)\b)[^=]*)[,:]([^,:]+=.+)")
_CONDITION = re.compile(r"\b(?:for|where|when|whenever|if|with|at|on)\b|\\(?:forall|in|to|[Rr]ightarrow|implies)\b")
_UNKNOWN = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]|\\(?:alpha|beta|theta|lambda|phi)")


def read(text: str, *, thousands: bool = True) -> Shape:
    """Reads tidy text. With `thousands`, 4,250 is one number wherever it can be."""
    if max(depths(text), default=0) > MAX_DEPTH:
        return Value(text)
    text = _E_NOTATION.sub(r"\1\\cdot10^{\2}", text)
    if _PART_NUMBER.match(text) and len(parts := _PART_NUMBER.split(text)[1:]) > 1:
        text = " ".join(f"“part” {number}: {part}" for number, part in enumerate(parts))
    text = _LEADING_DOMAIN.sub(r"\2 \1", _NEXT_LABEL.sub(", ", text))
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
    items: list[Shape] = []
    for part in parts:
        formula, domain = split_domain(part, before=split_domain(parts[0])[0] if items else "")
        if formula or not domain:
            items += [_read_named(choice) for choice in _both_signs(formula)]
        # In `(y, x) = (4, 1), (2, 3)` the names hold for both.
        if len(items) > 1 and isinstance(before := items[-2], Group) and before.declared:
            items[-1] = _with_names(items[-1], [item.name for item in before.items])
        # A clause also covers the formulas before it that have none.
        items = [replace(i, domain=domain) if domain and isinstance(i, Value) and not i.domain else i for i in items]
    if len(items) == 1:
        return items[0]
    if re.search(r"\bor\b", text) and all(isinstance(item, Group) and "\\infty" in text for item in items):
        return Group("union", tuple(items))
    # "x = 2 or y = 7" is no point.
    return Group("set" if re.search(r"\bor\b", text) and _is_point(items) else "list", _as_solutions(items))


def _is_point(items: Sequence[Shape]) -> bool:
    return len({item.name[:1] for item in items} - {""}) == len(items) > 1


def _as_solutions(items: list[Shape]) -> tuple[Shape, ...]:
    """`x = 1, y = 4, x = 3, y = 2` is two solutions, and so is `x_1 = 1, y_1 = 4, x_2 = 3, y_2 = 2`."""
    for names in ([item.name for item in items], [re.sub(r"_\{\d\}$", "", item.name) for item in items]):
        size = len(set(names))
        if not all(names) or not 1 < size < len(items):
            continue
        named = [replace(item, name=name) for item, name in zip(items, names, strict=True)]
        solutions = [tuple(named[at : at + size]) for at in range(0, len(items), size)]
        if all(len({item.name for item in solution}) == size for solution in solutions):
            return tuple(Group("()", solution) for solution in solutions)
    return tuple(items)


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
    label, value = split_label(text)
    if label:
        shape = _read(value) if value.count(":") < MAX_DEPTH else Value(value)
        return shape if shape.name or (isinstance(shape, Value) and "=" in shape.text) else replace(shape, name=label)
    # In "x = 1/3 ≈ 0.33" the exact side is the answer. In "x ≈ 0.33" there is no other.
    exact, *rounded = split_outside(text, _APPROX)
    if rounded:
        text = f"{exact}={rounded[0]}" if not exact or is_name(exact) else exact
    first, *rest = split_outside(text, _EQUALS)
    # In "x = 5 when y = 3" the last side is a condition's, not the result.
    if any(_CONDITION.search(side) for side in rest[:-1]) or (len(rest) > 1 and re.search(r"\\in\b[^=]*$", text)):
        return Value(text)
    if rest and rest[-1] and is_name(first):
        if enclosed(first) and "," in first:
            return _with_names(_read_bare(rest[-1]), squeeze(first)[1:-1].split(","))
        return replace(_read_bare(rest[-1]), name=squeeze(first))
    # "3 + 4 = 7" is a worked sum. With an unknown on the left it is an equation, and stays whole.
    if rest and rest[-1] and not _UNKNOWN.search(re.sub("“[^”]*”", "", first)):
        return _read_bare(rest[-1])
    return _read_bare(text)


def _with_names(shape: Shape, names: list[str]) -> Shape:
    if isinstance(shape, Value) or any(item.name for item in shape.items):
        return shape
    if shape.kind == "()" and len(shape.items) == len(names):
        items = tuple(replace(item, name=name) for item, name in zip(shape.items, names, strict=True))
        return replace(shape, items=items, declared=True)
    return replace(shape, items=tuple(_with_names(item, names) for item in shape.items))


def _read_bare(text: str) -> Shape:
    if len(parts := split_outside(text, _UNION)) > 1:
        pieces: list[Shape] = []
        for piece in map(_read_bare, parts):
            # In a union, {1, 5} is {1} and {5}.
            points = piece.items if isinstance(piece, Group) and piece.kind == "set" else ()
            pieces += [Group("set", (point,)) for point in points] or [piece]
        return Group("union", tuple(pieces))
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
    items = shape.items if isinstance(shape, Group) and shape.kind == "list" else (shape,)
    return Group("()" if _is_point(items) else "set", items)
