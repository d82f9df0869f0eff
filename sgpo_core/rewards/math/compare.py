"""Whether an answer equals the gold. Shapes, units, words and plain numbers are settled here, exactly.

What is left, one expression against another, goes to an `Algebra`, which only a worker process has.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache

from sgpo_core.rewards.math.domains import covers
from sgpo_core.rewards.math.inequalities import as_intervals
from sgpo_core.rewards.math.names import arguments, renamed, same_name, variables
from sgpo_core.rewards.math.notation import squeeze, tidy
from sgpo_core.rewards.math.numbers import allowed_slack, close, exact
from sgpo_core.rewards.math.structure import Group, Shape, Value, read
from sgpo_core.rewards.math.units import compatible, split_unit
from sgpo_core.rewards.math.words import as_words, spelled_number

Algebra = Callable[[str, str], bool]

MAX_ANSWER = 2000
_UNORDERED = ("list", "set")
_CLOCK = re.compile(r"0?(\d{1,2}:[0-5]\d)")
_OPTION = re.compile(
    r"(?:[(\[] ?“?([A-J]|[a-e](?=”? ?\) ))”? ?[)\]][.:]?|“?([A-J])”? ?[.):])(?: +|(?<!:))"
    r"(?![-+=^/.] |“?[A-Z]”?(?:\W|$)\W*(?:=|$))(\S.*)"
)
_ANOTHER_OPTION = re.compile(r"(?<![\w)}])\( ?“?[A-Ja-e]”? ?\)|(?:,|\band|\bor) “?[A-J]”?(?:[.):]|$|,)")
# The option itself may be "Both A and B".
_OF_OPTIONS = re.compile(r"(?:“?[Bb]oth”? )?“?[A-J]”? and “?[A-J]”?")


class _NeedsAlgebra(Exception):
    pass


def decide(gold: str, answer: str) -> bool | None:
    """The verdict, or None if it takes algebra."""

    def give_up(gold: str, answer: str) -> bool:
        raise _NeedsAlgebra

    try:
        return equal(gold, answer, give_up)
    except _NeedsAlgebra:
        return None


def equal(gold: str, answer: str, algebra: Algebra) -> bool:
    if max(len(gold), len(answer)) > MAX_ANSWER:
        return False
    (gold, gold_shape), (answer, shape) = _read(gold), _read(answer)
    if not gold or not answer:
        return False
    if gold.isdecimal() and answer.isdecimal():
        return int(gold) == int(answer)
    if squeeze(gold) == squeeze(answer):
        return True
    readings = [shape, read(answer, thousands=False)] if isinstance(gold_shape, Group) else [shape]
    # "(B) 12" is a letter and a value. Whichever of them both sides give must agree.
    (gold_letter, gold_value), (letter, value) = _option(gold), _option(answer)
    if letter and (re.search(r"\bor\b", value) and not re.search(r"\bor\b", gold_value) and not as_intervals(value)):
        return False
    if gold_letter and letter:
        return gold_letter == letter and _same(read(gold_value), read(value), algebra)
    golds = [Value(f"“{gold_letter}”"), read(gold_value)] if gold_letter else [gold_shape]
    readings = [Value(f"“{letter}”"), read(value)] if letter else readings
    return any(_same(one, reading, algebra) for one in golds for reading in dict.fromkeys(readings))


def _option(text: str) -> tuple[str, str]:
    option = _OPTION.fullmatch(text)
    if not option or (_ANOTHER_OPTION.search(option[3]) and not _OF_OPTIONS.fullmatch(option[3])):
        return "", text
    return (option[1] or option[2]).upper(), option[3]


def normal_form(answer: str) -> str:
    """The same text for answers that differ only in spelling, order, name or unit."""
    return _render(_read(answer)[1]) if len(answer) <= MAX_ANSWER else answer[:MAX_ANSWER]


@lru_cache(4096)
def _read(text: str) -> tuple[str, Shape]:
    text = tidy(text)
    return text, Value(text) if text.isdigit() else read(text)


def _render(shape: Shape) -> str:
    if isinstance(shape, Value):
        text = spelled_number(shape.text) or squeeze(shape.text)
        number = exact(text)
        text = str(number) if number is not None else as_words(shape.text) or text
        return text + "%" * (shape.unit == "%")
    items = [_render(item) for item in _in_order(shape)]
    if shape.kind in _UNORDERED:
        return ", ".join(sorted(items)) or "\\{\\}"
    if shape.kind == "union":
        return " \\cup ".join(sorted(items))
    opening, closing = ("(", ")") if shape.kind == "matrix" else (shape.kind[0], shape.kind[1])
    return opening + ", ".join(items) + closing


def _same(gold: Shape, answer: Shape, algebra: Algebra) -> bool:
    if isinstance(gold, Value) and isinstance(answer, Value):
        return _same_value(gold, answer, algebra)
    if not same_name(gold.name, answer.name):
        return False
    if isinstance(gold, Group) and isinstance(answer, Group) and _comparable(gold, answer):
        if gold.kind == answer.kind == "union" or {gold.kind, answer.kind} <= {*_UNORDERED}:
            return _same_members(gold, answer, algebra)
        if all(item.name for item in gold.items + answer.items) and "()" in (gold.kind, answer.kind):
            return _same_members(gold, answer, algebra)
        return _same_in_order(gold.items if gold.declared else _in_order(gold), _in_order(answer), algebra)
    # One value may be said twice ("1/2 or 0.5") or be put in a set. A list of guesses fails here.
    if isinstance(answer, Group) and answer.kind in _UNORDERED and answer.items:
        return all(_same(gold, item, algebra) for item in answer.items)
    if isinstance(gold, Group) and gold.kind == "set" and len(gold.items) == 1:
        return _same(gold.items[0], answer, algebra)
    # Only algebra can tell that a set difference or a harder inequality gives these intervals.
    value = gold if isinstance(gold, Value) else answer
    if isinstance(value, Value) and re.search(r"\\(?:setminus|backslash|cap|[lg]e\b)|[<>]", value.text):
        return algebra(*(squeeze(s.text) if isinstance(s, Value) else _render(s) for s in (gold, answer)))
    return False


def _comparable(gold: Group, answer: Group) -> bool:
    kinds = {gold.kind, answer.kind}
    if kinds != {"list", "()"}:
        return len(kinds) == 1 or kinds in ({"list", "set"}, {"matrix", "()"}, {"matrix", "[]"})
    # A tuple may lose its brackets, and a list may gain them, but two roots are not an open interval.
    pair, listed = (gold, answer) if gold.kind == "()" else (answer, gold)
    names = [item.name for item in listed.items]
    lists_coordinates = len(set(names)) == len(names) or (listed is answer and not any(names))
    is_range = len(pair.items) == 2 and (re.fullmatch("[a-z]", pair.name) or not lists_coordinates)
    return not is_range and all(isinstance(item, Value) for item in gold.items + answer.items)


def _in_order(group: Group) -> Sequence[Shape]:
    """`y = 8, x = 3` is the point (3, 8). `(n, k) = (5, 2)` keeps its order, as its letters have no usual one."""
    if group.declared and not any({item.name for item in group.items} <= {*usual} for usual in ("xyz", "abcd")):
        return group.items
    named = group.kind in ("list", "()") and all(re.fullmatch(r"\\\w+|\w(?:_.+)?", item.name) for item in group.items)
    return sorted(group.items, key=lambda item: item.name.lstrip("\\")) if named else group.items


def _same_in_order(golds: Sequence[Shape], answers: Sequence[Shape], algebra: Algebra) -> bool:
    return len(golds) == len(answers) and all(_same(g, a, algebra) for g, a in zip(golds, answers, strict=True))


def _same_members(gold_group: Group, answer_group: Group, algebra: Algebra) -> bool:
    golds, answers = gold_group.items, answer_group.items
    if len(golds) != len(answers):
        return False
    # Values without names cannot be shuffled among several named unknowns. Roots x_1 and x_2 are one unknown.
    unknowns = {re.sub(r"_\{\d\}$", "", answer.name) for answer in answers} - {""}
    if len({gold.name for gold in golds} - {""}) == len(golds) and not unknowns:
        return _same_in_order(golds, answers, algebra)
    if len(unknowns) == len(answers) and gold_group.kind == "list" and not any(gold.name for gold in golds):
        return any(_same_in_order(golds, order, algebra) for order in (answers, _in_order(answer_group)))
    left = list(answers)
    for gold in golds:
        # Trying the look-alikes first saves most of the algebra.
        form = _render(gold)
        candidates = sorted(left, key=lambda answer: _render(answer) != form)
        match = next((answer for answer in candidates if _same(gold, answer, algebra)), None)
        if match is None:
            return False
        left.remove(match)
    return True


def _same_value(gold: Value, answer: Value, algebra: Algebra) -> bool:
    answer = _with_variables_of(gold, answer)
    if not covers(gold.domain, answer.domain, gold.text):
        return False
    # Where either side is an equation that stayed whole, `y = 2x` is an equation too, not a named value.
    if "=" in gold.text + answer.text or not same_name(gold.name, answer.name):
        sides = [squeeze(f"{value.name}={value.text}" if value.name else value.text) for value in (gold, answer)]
        if "(" in gold.name and "(" in answer.name:
            return False
        return all("=" in side for side in sides) and (sides[0] == sides[1] or algebra(*sides))
    gold, answer = _with_unit_of(answer, gold), _with_unit_of(gold, answer)
    if not compatible(gold.unit, answer.unit):
        return False
    if gold.unit.startswith("%") != answer.unit.startswith("%"):
        return _same_percent(gold, answer, algebra)
    return _same_text(gold.text, answer.text, algebra)


def _with_variables_of(gold: Value, answer: Value) -> Value:
    """f(t) = 5t is f(x) = 5x, and "2nπ for integers n" is "2kπ for integers k"."""
    theirs, ours = (arguments(v.name) or ([v.domain.variable] if v.domain else []) for v in (gold, answer))
    # A letter that the answer already uses for something else cannot be taken.
    if theirs == ours or len(theirs) != len(set(ours)) or len(theirs) != len(ours):
        return answer
    if (variables(answer.text) - {*ours}) & {*theirs}:
        return answer
    names = dict(zip(ours, theirs, strict=True))
    name = answer.name[:1] + squeeze(renamed(answer.name[1:], names))
    return replace(answer, text=renamed(answer.text, names), name=name)


def _with_unit_of(other: Value, value: Value) -> Value:
    """Against 18 metres, the m of `18 m` is no variable."""
    if other.unit and not value.unit:
        text, unit = split_unit(value.text, letters_are_units=True)
        if unit == other.unit:
            return replace(value, text=text, unit=unit)
    return value


def _same_percent(gold: Value, answer: Value, algebra: Algebra) -> bool:
    """35% is 0.35, or 35 with its unit left out. But 0.35% is not 0.35: that is a slip."""
    texts = [squeeze(value.text) for value in (gold, answer)]
    percent = 0 if gold.unit else 1
    face, other = exact(texts[percent]), exact(texts[1 - percent])
    if (face is None or abs(face) >= 1) and _same_text(texts[0], texts[1], algebra):
        return True
    if face is not None and other is not None:
        return close(face / 100, other, allowed_slack(texts[percent] + "\\cdot10^{-2}", texts[1 - percent]))
    texts[percent] = f"\\frac{{{texts[percent]}}}{{100}}"
    return algebra(texts[0], texts[1])


def _same_text(gold: str, answer: str, algebra: Algebra) -> bool:
    gold, answer = spelled_number(gold) or gold, spelled_number(answer) or answer
    words = as_words(gold), as_words(answer)
    quoted = "“" in gold + answer
    gold, answer = squeeze(gold), squeeze(answer)
    if gold == answer or (words[0] and words[0] == words[1]) or (quoted and gold.casefold() == answer.casefold()):
        return True
    if any(word and len(word) > 1 for word in words):
        return gold.casefold() == answer.casefold()
    # As ratios, 4:30 and 2:15 would be equal.
    if (gold_time := _CLOCK.fullmatch(gold)) and (time := _CLOCK.fullmatch(answer)):
        return gold_time[1] == time[1]
    gold_number, number = exact(gold), exact(answer)
    if gold_number is not None and number is not None:
        return close(gold_number, number, allowed_slack(gold, answer))
    return algebra(gold, answer)
