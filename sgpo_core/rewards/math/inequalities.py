"""Rewrites bounds on one variable as intervals, so that `x > 4` and `(4, ∞)` are the same answer."""

import re

from sgpo_core.rewards.math.brackets import split_outside

_RELATION = re.compile(r"(<|>|\\(?:le|ge|ne)(?![a-zA-Z]))")
_OR = re.compile(r"(?:, ?)?\bor\b|\\cup(?![a-zA-Z])")
_OR_COMMA = re.compile(f"{_OR.pattern}|,")
_AND = re.compile(r"(?:, ?)?\band\b|,")
_VARIABLE = re.compile(r"[a-zA-Z]|\\(?:alpha|beta|theta|lambda|phi)")
_HOLDS_A_VARIABLE = re.compile(r"(?<![\\a-zA-Z])(?!e\b)[a-zA-Z]|=")
_CONSTANTS = r"(?:(?!\\[lgn]e\b)\\[a-zA-Z]+\b|e\b|[^a-zA-Z<>=“])+"
_GIVEN = re.compile(
    rf"({_VARIABLE.pattern}) ?= ?({_CONSTANTS})|(?:({_VARIABLE.pattern}) ?\\in ?)?((?:[(\[]|\\\{{){_CONSTANTS}[)\]}}])"
)
_FLIPPED = {"<": ">", ">": "<", "\\le": "\\ge", "\\ge": "\\le", "\\ne": "\\ne"}
# Where each bound stands in an interval, and how its limit @ is written there.
_ENDS = {">": (0, "(@"), "\\ge": (0, "[@"), "\\ne": (1, "@) \\cup (@"), "<": (2, "@)"), "\\le": (2, "@]")}


def as_intervals(text: str) -> str | None:
    """`x < 1 or x = 4` gives `x \\in (-\\infty,1) \\cup \\{4\\}`. Anything harder gives None."""
    if not (_RELATION.search(text) or re.search(r"\\in\b.*\bor\b|\bor\b.*\\in\b", text)):
        return None
    variables, intervals = set(), []
    # Beside a single point, a comma can only mean "or".
    for choice in split_outside(text, _OR_COMMA if "=" in text and " or " not in text else _OR):
        if given := _GIVEN.fullmatch(choice):
            variables.add(given[1] or given[3])
            intervals.append(given[4] or f"\\{{{given[2]}\\}}")
        elif bounded := _interval(choice):
            variables |= bounded[0]
            intervals.append(bounded[1])
        else:
            return None
    variables.discard(None)
    return f"{variables.pop()} \\in " + " \\cup ".join(intervals) if len(variables) == 1 else None


def _interval(text: str) -> tuple[set[str], str] | None:
    """The variables of bounds that must all hold, and what they leave."""
    variables, limits = set(), {}
    for clause in split_outside(text, _AND):
        if len(pieces := [piece.strip() for piece in _RELATION.split(clause)]) == 1:
            return None
        for left, relation, right in zip(pieces[::2], pieces[1::2], pieces[2::2], strict=False):
            if not _VARIABLE.fullmatch(left) or (left == "e" and _VARIABLE.fullmatch(right)):
                left, relation, right = right, _FLIPPED[relation], left
            place, end = _ENDS[relation]
            if not _VARIABLE.fullmatch(left) or not right or _HOLDS_A_VARIABLE.search(right) or place in limits:
                return None
            variables.add(left)
            limits[place] = end.replace("@", right)
    return variables, ",".join(end for _, end in sorted(({0: "(-\\infty", 2: "\\infty)"} | limits).items()))
