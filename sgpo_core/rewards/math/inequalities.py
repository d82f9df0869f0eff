"""Rewrites bounds on one variable as intervals, so that `x > 4` and `(4, ∞)` are the same answer."""

import re
from typing import NamedTuple

from sgpo_core.rewards.math.brackets import split_outside

_RELATION = re.compile(r"(<|>|\\(?:le|ge|ne)(?![a-zA-Z]))")
_OR = re.compile(r"(?:, ?)?\bor\b|\\cup(?![a-zA-Z])")
_AND = re.compile(r"(?:, ?)?\band\b|,")
_VARIABLE = re.compile(r"[a-zA-Z]|\\(?:alpha|beta|theta|lambda|phi)")
_HOLDS_A_VARIABLE = re.compile(r"(?<![\\a-zA-Z])(?!e\b)[a-zA-Z]|=")
_FLIPPED = {"<": ">", ">": "<", "\\le": "\\ge", "\\ge": "\\le", "\\ne": "\\ne"}


class _Bound(NamedTuple):
    variable: str
    relation: str
    limit: str


def as_intervals(text: str) -> str | None:
    """`x < 1 or x ≥ 4` gives `x \\in (-\\infty,1) \\cup [4,\\infty)`. Anything harder gives None."""
    if not _RELATION.search(text):
        return None
    variables, intervals = set(), []
    for choice in split_outside(text, _OR):
        clauses = [_bounds(clause) for clause in split_outside(choice, _AND)]
        bounds = [bound for clause in clauses for bound in clause]
        if not all(clauses) or (interval := _interval(bounds)) is None:
            return None
        variables |= {bound.variable for bound in bounds}
        intervals.append(interval)
    return f"{variables.pop()} \\in " + " \\cup ".join(intervals) if len(variables) == 1 else None


def _bounds(clause: str) -> list[_Bound]:
    pieces = [piece.strip() for piece in _RELATION.split(clause)]
    bounds = []
    for left, relation, right in zip(pieces[::2], pieces[1::2], pieces[2::2], strict=False):
        if not _VARIABLE.fullmatch(left) or (left == "e" and _VARIABLE.fullmatch(right)):
            left, relation, right = right, _FLIPPED[relation], left
        if not _VARIABLE.fullmatch(left) or not right or _HOLDS_A_VARIABLE.search(right):
            return []
        bounds.append(_Bound(left, relation, right))
    return bounds


def _interval(bounds: list[_Bound]) -> str | None:
    if len(bounds) == 1 and bounds[0].relation == "\\ne":
        return f"(-\\infty,{bounds[0].limit}) \\cup ({bounds[0].limit},\\infty)"
    lower = [("(" if b.relation == ">" else "[") + b.limit for b in bounds if b.relation in (">", "\\ge")]
    upper = [b.limit + (")" if b.relation == "<" else "]") for b in bounds if b.relation in ("<", "\\le")]
    if len(lower) > 1 or len(upper) > 1 or len(lower) + len(upper) < len(bounds):
        return None
    return ",".join((lower or ["(-\\infty"]) + (upper or ["\\infty)"]))
