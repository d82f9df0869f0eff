"""Clauses that say where a formula holds: "for all real x", "where k ∈ Z" or "(x > 0)"."""

import re
from typing import NamedTuple

from sgpo_core.rewards.math.inequalities import as_intervals
from sgpo_core.rewards.math.names import variables
from sgpo_core.rewards.math.notation import squeeze, unquote

_OPENING = re.compile(
    r"\(? ?“?(?:\b(?:for|where|with|whenever|on)\b|\\forall|其中)|(?:^|\(|(?<=[\w}] ))(?=[a-zA-Z] ?\\in\b)"
    r"|(?:^|\()(?=[-\w\\ ]{0,12}(?:[<>]|\\[lgn]e\b))|^(?=[a-zA-Z] “?(?:is|are)\b)"
)
_FILLER = re.compile(
    r"\b(?:for|where|with|whenever|on|all|every|each|any|some(?! *x\b)|is(?: an?)?|are|an?(?= [a-z]{3})"
    r"|arbitrary|non-?zero|constants?|numbers?|values?|of|in|the|domain)\b|\\forall|\\in\b|其中|为|任意|常数"
)
_NUMBER_SETS = {
    "N": r"positive integers?|naturals?|正整数|[NZ][_^]\{?(?:\+|\\cdot ?|> ?0)\}?|\bN\b",
    "R+": r"positive reals?|\(-\\infty,\\infty\)[_^]\{?(?:\+|> ?0)\}?",
    "N0": r"non-?negative integers?|Z[_^]\{\\ge ?0\}",
    "C": r"complex|\bC\b",
    "Z": r"integers?|整数|\bZ\b",
    "Q": r"rationals?|\bQ\b",
    "R": r"reals?|实数|\(-\\infty,\\infty\)|\bR\b",
}


class Domain(NamedTuple):
    variable: str = ""
    numbers: str = ""
    """Which kind of number, if it is said."""
    bounds: str = ""


def split_domain(text: str, before: str = "") -> tuple[str, Domain | None]:
    """The formula and its domain. A clause that stands alone belongs to the formula `before` it."""
    for opening in _OPENING.finditer(text):
        formula, clause = text[: opening.start()].strip(), text[opening.start() :].strip()
        domain = _domain(clause[1:-1] if clause.startswith("(") and clause.endswith(")") else clause)
        subject = formula or before
        # In "x > 2, x ∈ Z" and in "x = 1, x > 3" the clause is more of the answer.
        is_formula = not re.search(r"[<>]|\\(?:[lgn]e|in)\b", subject)
        if domain and is_formula and domain.variable in variables(re.sub(r"^[a-zA-Z] ?=", "", subject)):
            return formula, domain
    return text, None


def covers(gold: Domain | None, answer: Domain | None, formula: str) -> bool:
    """Whether the answer's domain is the gold's. The kind of number may be left out, but not changed."""
    if not answer:
        return not (gold and gold.bounds)
    if gold:
        usual = ("Z", "N", "N0") if gold.variable in "ijkmn" else ("R",)
        return gold.bounds == answer.bounds and answer.numbers in ("", *([gold.numbers] if gold.numbers else usual))
    # A gold leaves out only what questions commonly set, and the point where it would divide by zero.
    if hole := re.fullmatch(r"\(-\\infty,(-?)(\d+)\)\\cup\(\1\2,\\infty\)", answer.bounds):
        factor = "" if hole[2] == "0" else rf".*{'[+]' if hole[1] else '-'}{hole[2]}\b"
        return bool(re.search(rf"(?:\}}\{{|/){factor}", squeeze(formula)))
    return answer.bounds in ("", "(0,\\infty)", "[0,\\infty)", "[1,\\infty)")


def _domain(clause: str) -> Domain | None:
    rest = " ".join(re.sub(r"\\mathbb ?\{?([A-Z])\}?", r" \1", unquote(clause)).split())
    numbers = ""
    for name, pattern in _NUMBER_SETS.items():
        rest, found = re.subn(pattern, " ", rest)
        numbers += name * bool(found)
    rest = _FILLER.sub(" ", rest).strip()
    if bounded := re.fullmatch(r"([a-zA-Z]|\\theta) ?(?:\\in)? *([(\[].+[)\]])?", as_intervals(rest) or rest):
        bounds = squeeze(bounded[2] or "")
        return Domain(bounded[1], numbers.replace("R+", "R"), bounds or "(0,\\infty)" * (numbers == "R+"))
    return None
