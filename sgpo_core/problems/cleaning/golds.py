"""The gold answer within a cell."""

import datetime
import math
import re
from typing import Any

from sgpo_core.problems.cleaning.cells import as_json, as_text, lookup, structured
from sgpo_core.problems.cleaning.numerals import LOST_DIGITS, comparable, respelled, without_separators
from sgpo_core.problems.problem_set import Unusable

MAX_GOLD_CHARACTERS = 10_000

_BOX = re.compile(r"\\(?:boxed|fbox)\s*(?=\{)|\\boxed\s+([^\s$]+)")
_BRACE = re.compile(r"\\.|[{}]")
_BETWEEN_BOXES = re.compile(r"(?:[\s$,]|\\[(),]|\\text\{|\}|\\quad|and){1,20}")
_HASHES = re.compile(r"####[ \t]*([^\n#]*)\Z")
_SAID = re.compile(r"(?:\bthe (?:final )?answer is:?|^(?:final )?answer:|^A:)[ \t]*(\S[^\n]{0,200}?)\.?\Z", re.I | re.M)
_PROSE = re.compile(r"\n|(?:\b[A-Za-z]{2,}[,.]? ){4}")
_WITH_UNIT = re.compile(r"^(-?[\d.,/]+) \([a-z][a-z ]{2,}\)$")  # "9 (apples)"
_MISSING = {"nan", "n/a", "#n/a", "null", "#value!", "#ref!", "#div/0!", "#name?", "#num!"}
# In JSON, "\frac" with a single backslash is a form feed and "rac".
_EATEN_ESCAPES = {"\frac": r"\frac", "\boxed": r"\boxed", "\text": r"\text", "\times": r"\times", "\theta": r"\theta"}


def gold_of(value: Any, *, worked: bool = False, decimal_comma: bool = False) -> str:
    """The gold as text, empty if there is none. In a `worked` solution, prose without a marked result is no gold."""
    value = structured(value)
    if isinstance(value, dict):
        inner = (lookup(value, name) for name in ("ground_truth", "answer", "target", "value", "text"))
        value = next((each for each in inner if each is not None), None)
        if value is None or isinstance(value, dict):
            raise Unusable("gold is an object")
    if isinstance(value, list | tuple):
        if len(as_json(value)) > MAX_GOLD_CHARACTERS and len(value) > 1:
            raise Unusable("gold too long")
        parts = [_part(each, worked) for each in value]
        distinct = len({comparable(part) for part in parts if part})
        return ", ".join(filter(None, parts)) if distinct > 1 else next(filter(None, parts), "")
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        raise Unusable("gold is a date or time (a spreadsheet turns 1/2 into one)")
    if isinstance(value, str):
        for eaten, meant in _EATEN_ESCAPES.items():
            value = value.replace(eaten, meant)
    if isinstance(value, float) and 1e15 <= abs(value) < math.inf:
        raise Unusable(LOST_DIGITS)
    gold = _final_answer(as_text(value), worked)
    if len(gold) > MAX_GOLD_CHARACTERS:
        raise Unusable("gold too long")
    if gold.count("$") == 2 and gold[0] == gold[-1] == "$":
        gold = gold[1:-1].strip()
    gold = _WITH_UNIT.sub(r"\1", gold)
    return "" if gold.casefold() in _MISSING else respelled(gold, decimal_comma=decimal_comma)


def _part(value: Any, worked: bool) -> str:
    """An inner list is a tuple, as in [[1, 2], [3, 4]]."""
    if isinstance(value, list | tuple) and len(value) > 1:
        return f"({', '.join(_part(each, worked) for each in value)})"
    return gold_of(value, worked=worked)


def _final_answer(text: str, worked: bool) -> str:
    boxed = _last_boxes(text)
    if (marked := _HASHES.search(text[-MAX_GOLD_CHARACTERS:])) and not _BOX.search(marked[1]):
        return without_separators(marked[1].strip())
    if boxed is not None:
        return boxed
    if said := _SAID.search(text[-300:]):
        return without_separators(said[1])
    if worked and _PROSE.search(text):
        raise Unusable("no final answer in the solution")
    return text


def _last_boxes(text: str) -> str | None:
    """The last box's content, with that of the boxes joined to it by commas or "and". "Or" may join two spellings."""
    contents: list[str] = []
    end = 0
    while box := _BOX.search(text, end):
        if not _BETWEEN_BOXES.fullmatch(text, end, box.start()):
            contents = []
        end = box.end() if box[1] else _group_end(text, box.end())
        contents.append(box[1].rstrip(".,") if box[1] else text[box.end() + 1 : end - 1].strip())
    return ", ".join(dict.fromkeys(contents)) if contents else None


def _group_end(text: str, start: int) -> int:
    depth = 0
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return brace.end()
    raise Unusable("gold's box is never closed")
