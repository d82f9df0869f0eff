"""Multiple-choice rows: lettered options in the problem, and a letter as the gold."""

import hashlib
import re
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any

from sgpo_core.problems.cells import as_text, jsonable, lookup, structured
from sgpo_core.problems.formats.rows import Malformed
from sgpo_core.problems.problem_set import Unusable

_LABELLED = re.compile(r"\(?([A-Za-z]) ?[).:]\s*(.*)", re.DOTALL)


@dataclass(frozen=True)
class Options:
    texts: list[str]
    labels: list[str]
    """What the source calls them, if anything. We always letter them from A."""

    def after(self, question: str) -> str:
        """The question with its options, unless it lists them already."""
        lettered = list(zip(ascii_uppercase, self.texts, strict=False))
        if all(text in question and re.search(rf"\b{letter}[).:]", question) for letter, text in lettered):
            return question
        return question + "\n\n" + "\n".join(f"{letter}. {text}" for letter, text in lettered)

    def letter_of_text(self, text: str) -> str:
        return ascii_uppercase[self.texts.index(text)]

    def readings(self, gold: str) -> tuple[str | None, str | None]:
        """The letters that a gold stands for as a position and as an option's text, unless it is a label."""
        if gold.upper() in (*self.labels, *ascii_uppercase):
            return None, None
        positions = {str(index): letter for index, letter in enumerate(ascii_uppercase[: len(self.texts)])}
        return positions.get(gold), self.letter_of_text(gold) if gold in self.texts else None

    def letters(self, cell: Any, gold: str) -> str:
        """The right option's letter, or several in order, as in "AD"."""
        items = structured(cell)
        items = items if isinstance(items, list) else [cell]
        if len(items) == 1 or gold in self.texts:
            try:
                return self._letter(gold, is_number=isinstance(items[0], int))
            except Unusable:
                items = re.split(r"(?:[\s,;&、，()\[\]]|\band\b)+|(?<=[A-Z])(?=[A-Z])", gold)
                items = list(filter(None, items))
                if not items or len(set(items)) < len(items) or not all(len(i) == 1 and i.isalpha() for i in items):
                    raise
        if len(items) == len(self.texts) and all(each in (0, 1) for each in items) and any(items):
            items = [index for index, is_right in enumerate(items) if is_right]
        return "".join(sorted({self._letter(as_text(each), is_number=isinstance(each, int)) for each in items}))

    def _letter(self, gold: str, *, is_number: bool) -> str:
        """The letter that a gold stands for: by label, by position from 0, or by the option's text."""
        letters = list(ascii_uppercase[: len(self.texts)])
        label = gold.strip("(). ").upper()
        for labels in (self.labels, letters):
            if label in labels:
                return letters[labels.index(label)]
        by_position = gold.isdecimal() and len(gold) < 3 and int(gold) < len(letters)
        if gold in self.texts and not (by_position and is_number):
            return self.letter_of_text(gold)
        if by_position:
            return letters[int(gold)]
        both = _LABELLED.fullmatch(gold)
        if both and (both[1].upper(), both[2]) in zip(letters, self.texts, strict=True):
            return both[1].upper()
        if gold == str(len(letters)):
            # Every other row would be off by one.
            raise Malformed(
                f"the gold is {gold} with {gold} options, but positions count from 0. Give golds as letters."
            )
        raise Unusable("gold is not one of the options")


def shuffled(question: str, texts: list[str]) -> Options:
    """Options in an order that depends on the text alone, so that the right one is not always first."""
    return Options(sorted(set(texts), key=lambda text: hashlib.sha256(f"{question}{text}".encode()).digest()), [])


def options_of(cells: list[Any]) -> Options | None:
    """The options in one cell or in a cell each. None if this row has none."""
    value = structured(cells[0]) if len(cells) == 1 else cells
    labels: list[Any] = []
    if isinstance(value, str):
        value = _split(value)
    elif isinstance(value, dict):
        if lookup(value, "text") is not None:
            labels, value = lookup(value, "label") or [], lookup(value, "text")
        else:
            labels, value = list(value), list(value.values())
    if not isinstance(value, list) or not isinstance(labels, list):
        return None
    if value and all(isinstance(each, dict | list) for each in value) and all(pairs := list(map(_labelled, value))):
        labels, value = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    if any(isinstance(each, dict) for each in value):
        raise Unusable("options are objects without a text")
    texts = [as_text(jsonable(each) if isinstance(each, list) else each) for each in value]
    while texts and not texts[-1]:
        texts.pop()
    if len(texts) < 2:
        return None
    if len(texts) > len(ascii_uppercase):
        raise Unusable("more than 26 options")
    prefixed = [found for found in map(_LABELLED.fullmatch, texts) if found]
    if "".join(found[1] for found in prefixed).upper() == ascii_uppercase[: len(texts)]:
        texts = [found[2] for found in prefixed]
    return Options(texts, [as_text(label).upper() for label in labels[: len(texts)]])


def _labelled(option: Any) -> tuple[Any, ...]:
    """The label and the text of {"A": "Iron"}, {"label": "A", "text": "Iron"} or ["A", "Iron"]."""
    if isinstance(option, list):
        return tuple(option) if len(option) == 2 and re.fullmatch("[A-Z]", str(option[0])) else ()
    label, text = (
        next((each for name in names if (each := lookup(option, name)) is not None), None)
        for names in (("label", "key", "letter", "option", "id"), ("text", "value", "content", "choice", "option"))
    )
    filled = [pair for pair in option.items() if pair[1] is not None]
    return (label, text) if text is not None else filled[0] if len(filled) == 1 else ()


def _split(text: str) -> list[str]:
    """Options in one string: "A) 1 B) 2", "a ) 1 , b ) 2", or parted by lines, bars, semicolons or commas."""
    first = re.match(r"\s*(\(?)([Aa])( ?[).:])", text)
    if not first:
        separator = next((each for each in ("\n", "|", ";", ", ") if each in text), "\n")
        return (text if separator == "\n" else text.strip("[]")).split(separator)
    parts = []
    for letter in ascii_uppercase[1:] if first[2] == "A" else ascii_uppercase[1:].lower():
        label = re.escape(first[1] + letter + first[3])
        *done, text = re.split(rf"(?:\s?[,;]\s?|\s)(?={label})", text, maxsplit=1)
        if not done:
            break
        parts += done
    return [*parts, text]
