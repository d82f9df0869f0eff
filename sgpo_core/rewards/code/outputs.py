"""Compares what a program printed with what was expected, as leniently as the problem allows."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Self

from sgpo_core.rewards.code.inside.values import TOLERANCE, is_close

_SPACES = "\t\r\v\f\xa0"
_WORD = re.compile(r"[^ \n]+|\n")
_WHOLE = re.compile(r"0|-?[1-9][0-9]*")
_NUMBER = re.compile(r"[-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
# An exponent needs its sign, or a word in hexadecimal could pass for a number.
_DECIMAL = re.compile(r"(?<!\S)-?[0-9]+(?:\.[0-9]+(?:[eE][-+]?[0-9]+)?|[eE][-+][0-9]+)(?!\S)")
# As in 1.10 or 07.5, whose zeros are meant.
_PADDED = re.compile(r"(?<!\S)-?(?:[0-9]+\.[0-9]{1,4}0|0[0-9]+\.[0-9]+)(?!\S)")
# Pages that lost their superscripts write 10-6, so only the words around it tell an error from a range.
_AMOUNT = r"\b(?:10[\s^*{($]{0,6}[-−–] ?(1[0-5]|[1-9])|([1-9]e-[0-9]{1,2}|0\.0{1,14}[15]))\b"
_STATED_TOLERANCE = re.compile(
    rf"\b(?:errors?|precision|accuracy|tolerance)\b(?:(?!\b(?:if|when|unless)\b)[^.]){{0,120}}?{_AMOUNT}"
    rf"|\bwithin\W{{1,4}}{_AMOUNT}(?:(?<=[\^{{e]-[0-9])|\W{{1,5}}(?:of|from|absolute|relative)\b)"
    r"|\bat least ([1-9]|1[0-5]) (?:decimal (?:places|digits)|digits after the (?:decimal )?point)",
    re.IGNORECASE,
)
_ANY_CASE = re.compile(
    r"\b(?:any|either|arbitrary|regardless of(?: the)?|ignoring) (?:letter )?(?:case|register)\b|case[- ]insensitive"
    r"|not case[- ]sensitive|\bcase (?:of \w+ )?(?:does not|doesn't) matter"
    r"|\b(?:upper|lower)[- ]?(?:case)? or (?:upp|low)",
    re.IGNORECASE,
)
_MOST_VERDICTS = 3
_NEARBY_CHARACTERS = 300


@dataclass(frozen=True)
class Comparison:
    """Every line and word counts, but not the spaces between them."""

    stated_tolerance: float | None = None
    has_decimals: bool = False
    """Whether any of the row's outputs has one. A whole number may then be a decimal, as C++ prints it."""
    has_fixed_digits: bool = False
    """Whether any is padded with zeros. The problem then prescribes the digits, unless it states an error."""
    in_any_case: frozenset[str] = frozenset()

    @classmethod
    def of(cls, statement: str, outputs: Sequence[str]) -> Self:
        has_decimals = any(_DECIMAL.search(output) for output in outputs if "." in output or "e" in output)
        has_fixed_digits = has_decimals and any(map(_PADDED.search, outputs))
        return cls(_stated_tolerance(statement), has_decimals, has_fixed_digits, _caseless_words(statement, outputs))

    def accepts(self, printed: str, expected: str) -> bool:
        printed, expected = _evenly_spaced(printed), _evenly_spaced(expected)
        # Word by word, since a list of an output's words takes up to a hundred times its size.
        words = zip_longest(_WORD.finditer(printed), _WORD.finditer(expected))
        return printed == expected or all(own and wanted and self._same(own[0], wanted[0]) for own, wanted in words)

    def _same(self, word: str, expected: str) -> bool:
        if word == expected or (word.lower() == expected.lower() and word.lower() in self.in_any_case):
            return True
        if not (_NUMBER.fullmatch(word) and math.isfinite(float(word))):
            return False
        is_decimal = _DECIMAL.fullmatch(expected)
        if not (is_decimal or (_WHOLE.fullmatch(expected) and _DECIMAL.fullmatch(word))):
            return False
        if tolerance := self.stated_tolerance:
            return math.isclose(float(word), float(expected), rel_tol=tolerance, abs_tol=tolerance)
        if self.has_fixed_digits:
            return False
        if is_decimal:
            return is_close(float(word), expected)
        # It may be a count, of which a millionth can be more than one.
        return self.has_decimals and abs(float(word)) < 2**53 and abs(float(word) - float(expected)) <= TOLERANCE


def _stated_tolerance(statement: str) -> float | None:
    if not (stated := _STATED_TOLERANCE.search(statement)):
        return None
    amount = next(filter(None, stated.groups()))
    return 10.0 ** -int(amount) if amount.isdigit() else float(amount)


def _caseless_words(statement: str, outputs: Sequence[str]) -> frozenset[str]:
    """Yes and no, and other verdicts such as `First` and `Second` where the permission stands next to them."""
    if not (allowed := _ANY_CASE.search(statement)):
        return frozenset()
    verdicts: set[str] = set()
    for word in (word[0].lower() for output in outputs for word in re.finditer(r"[A-Za-z]+", output)):
        verdicts.add(word)
        if len(verdicts) > _MOST_VERDICTS:
            return frozenset({"yes", "no"})
    before = statement[max(allowed.start() - _NEARBY_CHARACTERS, 0) : allowed.start()].lower()
    is_about_output = re.search(r"(?:print|output|answer)[^.]*\Z", before)
    return frozenset({"yes", "no"} | (verdicts & set(re.findall(r"[a-z]{2,}", before)) if is_about_output else set()))


def _evenly_spaced(text: str) -> str:
    for space in _SPACES:
        text = text.replace(space, " ")
    while "  " in text:
        text = text.replace("  ", " ")
    return text.replace(" \n", "\n").replace("\n ", "\n").strip(" \n")
