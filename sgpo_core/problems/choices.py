"""Multiple-choice rows: lettered options in the problem, and a letter as the gold."""

import re
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any

from sgpo_core.problems.cells import as_text, lookup, structured
from sgpo_core.problems.problem_set import Unusable

_LABELLED = re.compile(r"\(?([A-Za-z]) ?[).:]\s*(.*)", re.DOTALL)
_INLINE = re.compile(r"\s*,\s*(?=[b-j] ?\) )")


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

    def letter(self, gold: str, *, is_number: bool) -> str:
        """The letter that a gold stands for: by label, by position from 0, or by the option's text."""
        letters = list(ascii_uppercase[: len(self.texts)])
        label = gold.strip("(). ").upper()
        for labels in (self.labels, letters):
            if label in labels:
                return letters[labels.index(label)]
        by_position = gold.isdecimal() and len(gold) < 3 and int(gold) < len(letters)
        if gold in self.texts and not (by_position and is_number):
            return letters[self.texts.index(gold)]
        if by_position:
            return letters[int(gold)]
        both = _LABELLED.fullmatch(gold)
        if both and (both[1].upper(), both[2]) in zip(letters, self.texts, strict=True):
            return both[1].upper()
        raise Unusable("gold is not one of the options")


def options_of(cells: list[Any]) -> Options | None:
    """The options in one cell or in a cell each. None if this row has none."""
    value = structured(cells[0]) if len(cells) == 1 else cells
    labels: list[Any] = []
    if isinstance(value, str):
        value = _INLINE.split(value) if _INLINE.search(value) else value.split("\n")
    elif isinstance(value, dict):
        if lookup(value, "text") is not None:
            labels, value = lookup(value, "label") or [], lookup(value, "text")
        else:
            labels, value = list(value), list(value.values())
    if not isinstance(value, list) or not isinstance(labels, list):
        return None
    if value and all(isinstance(each, dict) for each in value):
        labels, value = [lookup(each, "label") for each in value], [lookup(each, "text") for each in value]
    texts = [as_text(each) for each in value]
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
