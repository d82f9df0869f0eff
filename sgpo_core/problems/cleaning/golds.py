"""The gold answer within a cell."""

import datetime
import json
import math
import re
from typing import Any

from sgpo_core.problems.cells import as_json, as_text, jsonable, plain_name, structured
from sgpo_core.problems.cleaning.numerals import LOST_DIGITS, comparable, respelled, without_separators
from sgpo_core.problems.problem_set import Unusable

MAX_GOLD_CHARACTERS = 10_000
PLACEHOLDER = "gold is a placeholder, such as 'proof'"

_BOX = re.compile(r"\\(?:boxed|fbox)\s*(?=\{)|\\boxed\s+([^\s$]+)")
_BRACE = re.compile(r"\\.|[{}]")
_BETWEEN_BOXES = re.compile(r"(?:[\s$,]|\\[(),]|\\text\{|\}|\\quad|and|\b[a-z](?:_\w)? ?=){1,20}")
_HASHES = re.compile(r"####[ \t]*([^\n#]*)\Z")
_SAID = re.compile(r"(?:\bthe (?:final )?answer is:?|^(?:final )?answer:|^A:)[ \t]*(\S[^\n]{0,200}?)\.?\Z", re.I | re.M)
_FINAL_BOX = re.compile(r"final answer.*\\(?:boxed|fbox)", re.IGNORECASE | re.DOTALL)
_UNFINISHED = re.compile(r"(?:<(\w+)>(?:(?!</\1>).){0,200}|:)\Z", re.DOTALL)
_PROSE = re.compile(r"(?:\b[A-Za-z]{2,}[,.]? ){4}")
_LAYOUT = re.compile(r"\\begin\{(\w{1,20}\*?)\}.{0,10000}?\\end\{\1\}|\\[A-Za-z]+|^\W*\w+\s*=", re.DOTALL)
_STEP = re.compile(r"=|[^\W\d_]{3}")
_VALUE = re.compile(r"\d|\\|^(?:.|true|false)$", re.IGNORECASE)
_WITH_REMARK = re.compile(r"(-?[\d.,/]+) \(([A-Za-z][a-z ]{2,})\)")  # "9 (apples)"
_SCALE = re.compile(r"(?:in )?(hundred|thousand|[mb]illion|trillion)s?\b(?: of)?( [a-z]+)?", re.IGNORECASE)
_CHANGES_VALUE = re.compile(
    r"\b(?:(?:ten|hundred|thousand|\w+illion)(?:th)?|dozen|lakh|crore|mil|mln|bl?n|half|halve|third|(?:four|fif|six"
    r"|seven|eigh|nin)th|negative|minus|below|base|binary|octal|hex\w*|factorial|repeating|recurring|pi|or|least|most)s?\b"
    r"|^(?:squared|cubed)$|^[A-Z]"
)
_MISSING = {"nan", "n/a", "#n/a", "null", "#value!", "#ref!", "#div/0!", "#name?", "#num!", "<na>", "n.a.", "{}"}
_PLACEHOLDER = re.compile(
    r"(?:proof|proved?|not[ _-]?(?:found|available|applicable|given|provided|specified|stated)|missing|omitted|tb[ad]"
    r"|todo|(?-i:NA)|<?no[ _-]?(?:answer|gold)>?|\.{3,}|…|证明题?|to be determined"
    r"|n/?a\.|[(\[<](?:blank|empty|missing)[)\]>]|placeholder|no answer (?:given|provided)|暂无|待定"
    r"|answers (?:will|may) vary|\[invalid\]|<unk>|[-–—_]{2,}|\?+"
    r"|(?:see|as in) (?:the )?(?:proof|solution|explanation)s?|(?:证明|答案)?(?:略|详?见解[析答]))[.。]?",
    re.IGNORECASE,
)
_GOLD_KEYS = ("groundtruth", "answer", "target", "value", "text")
# Keys beside these that say something about a gold, and are no part of it.
_ABOUT_A_GOLD = re.compile(
    r"(?:style|type|kind|format|source|method|confidence|score|tolerance|aliases|span|solution|explanation|rationale"
    r"|reasoning|comment|note|difficulty|category|subject|topic)s?$"
    r"|^(?:normalized|matched|(?:answer|question)?u?id$|answer(?:start|end))"
)
# In JSON, "\frac" with a single backslash is a form feed and "rac".
_EATEN_ESCAPES = {"\frac": r"\frac", "\boxed": r"\boxed", "\text": r"\text", "\times": r"\times", "\theta": r"\theta"}


def gold_of(value: Any, *, worked: bool = False, brackets: str = "") -> str:
    """The gold as text, empty if there is none. `brackets` go around a list whose order counts.

    In a `worked` solution, prose without a marked result is no gold.
    """
    value = _unwrapped(value)
    if isinstance(value, dict | list | tuple) and len(as_json(value)) > MAX_GOLD_CHARACTERS and len(value) > 1:
        raise Unusable("gold too long")
    if isinstance(value, dict) or (isinstance(value, list) and any(isinstance(_unwrapped(i), dict) for i in value)):
        return json.dumps(jsonable(value), ensure_ascii=False) if value else ""
    if isinstance(value, list | tuple):
        return _listed(value, worked, brackets)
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
    if remark := _WITH_REMARK.fullmatch(gold):
        if scale := _SCALE.fullmatch(remark[2]):
            gold = f"{respelled(remark[1])} {scale[1].lower()}{scale[2] or ''}"
        elif not _CHANGES_VALUE.search(remark[2]):
            gold = remark[1]
    if _PLACEHOLDER.fullmatch(gold.removeprefix("\\text{").removesuffix("}")):
        raise Unusable(PLACEHOLDER)
    return "" if gold.casefold() in _MISSING else respelled(gold)


def is_object(gold: str) -> bool:
    return gold.startswith(('{"', '[{"'))


def is_unfinished(reply: str) -> bool:
    """Whether it ends in an opening tag or brace, or has no result yet and ends within a tag or in a colon."""
    opens = re.search(r"(?:<\w+>|\{)\Z", reply[-300:])
    return bool(opens or (_UNFINISHED.search(reply[-300:]) and not _has_result(reply)))


def states(reply: str, gold: str) -> bool:
    """Whether it marks a result, or gives the gold away anywhere but as the number of a step."""
    return _has_result(reply) or bool(re.search(rf"(?<!\w)(?<![Ss]tep ){re.escape(gold)}(?!\w)", reply))


def _has_result(text: str) -> bool:
    return bool(_BOX.search(text) or _HASHES.search(text) or _SAID.search(text[-300:]) or "</answer>" in text)


def rival_box(solution: str, gold: str) -> str | None:
    """A result that it boxes beside its gold, unless it says which is the final one."""
    try:
        boxes = [box for joined in _boxes(solution) for box in joined if box]
    except Unusable:
        return None
    ending = solution[-300:]
    if len(set(boxes)) < 2 or _HASHES.search(ending) or _FINAL_BOX.search(ending):
        return None
    return next((box for box in boxes if not _items(box) <= _items(gold)), None)


def _items(text: str) -> set[str]:
    return {comparable(item) for item in without_separators(text.rstrip(".")).split(",")}


def _unwrapped(value: Any) -> Any:
    """The gold in an object such as {"style": "rule", "ground_truth": 7}. An object that holds more stays whole."""
    value = structured(value)
    if not isinstance(value, dict):
        return value
    filled = {plain_name(str(name)): each for name, each in value.items() if each is not None}
    key = next((name for name in _GOLD_KEYS if name in filled), None)
    if key and all(name == key or each == filled[key] or _ABOUT_A_GOLD.search(name) for name, each in filled.items()):
        return _unwrapped(filled[key])
    return value if filled else None


def _listed(items: list[Any] | tuple[Any, ...], worked: bool, brackets: str) -> str:
    """One answer in several parts, in brackets where their order or their repeats count."""
    parts = [_part(each, worked) for each in items]
    filled, distinct = (
        list(filter(None, parts)),
        {comparable(part.casefold() if part[3:].isalpha() else part) for part in parts if part},
    )
    if "" in parts[: len(filled)]:
        raise Unusable("gold has an empty part")
    # ["7", "7.0"] and ["Paris", "Paris"] say one thing twice, and [3, 3] does not.
    respelt = len(distinct) == 1 and brackets != "[]" and all(isinstance(each, str) for each in items)
    if len(filled) < 2 or (respelt and (len(set(items)) > 1 or not _VALUE.search(filled[0]))):
        return "".join(filled[:1])
    brackets = "[]" if len(distinct) < len(filled) else brackets
    return brackets[:1] + ", ".join(filled) + brackets[1:]


def _part(value: Any, worked: bool) -> str:
    """An inner list is a tuple, as in [[1, 2], [3, 4]]."""
    if isinstance(value, list | tuple) and len(value) > 1:
        return f"({', '.join(_part(each, worked) for each in value)})"
    return without_separators(gold_of(value, worked=worked))


def _final_answer(text: str, worked: bool) -> str:
    boxes = _boxes(text)
    if (marked := _HASHES.search(text[-MAX_GOLD_CHARACTERS:])) and not _BOX.search(marked[1]):
        return without_separators(marked[1].strip())
    if boxes:
        return ", ".join(boxes[-1])
    if said := _SAID.search(text[-300:]):
        return without_separators(said[1])
    # Line breaks part a solution's steps, but also a matrix's rows and a list's items.
    has_steps = worked and re.search(r"[^,;]\n", text) and _STEP.search(_LAYOUT.sub(" ", text[:MAX_GOLD_CHARACTERS]))
    if has_steps or (worked and _PROSE.search(text)):
        raise Unusable("no final answer in the solution")
    return text


def _boxes(text: str) -> list[list[str]]:
    """The boxes' contents, grouped where commas or "and" join them. "Or" may join two spellings."""
    groups: list[list[str]] = []
    end = 0
    while box := _BOX.search(text, end):
        if not (groups and _BETWEEN_BOXES.fullmatch(text, end, box.start())):
            groups.append([])
        end = box.end() if box[1] else _group_end(text, box.end())
        groups[-1].append(box[1].rstrip(".,") if box[1] else text[box.end() + 1 : end - 1].strip())
    return groups


def _group_end(text: str, start: int) -> int:
    depth = 0
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return brace.end()
    raise Unusable("gold's box is never closed")
