"""Golds that are plain numbers, in the spellings that people and spreadsheets give them."""

import re
from decimal import Decimal

from sgpo_core.problems.cells import as_text
from sgpo_core.problems.problem_set import Unusable

LOST_DIGITS = "gold lost digits when it was saved as a float"

_ASCII = str.maketrans("０１２３４５６７８９．－−–\xa0\u202f\u2009", "0123456789.---   ")
_DIGITS = re.compile(r"[-+]?[\d.,\s']+(?:[eE][-+]?\d+)?")
# Groups split by an ordinary space may be a list; typographic spaces and apostrophes only split thousands.
_GROUPED = re.compile(r"-?[1-9]\d{0,2}(?:[\xa0\u202f\u2009']\d{3})+(?:[.,]\d+)?")
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?")
# One number outside any bracket, with whatever stands around it.
_COMMA_QUANTITY = re.compile(
    r"([^\d.,;(\[{]*)((?:[1-9]\d{0,2}(?:[. ]\d{3})+|\d+)(?:,\d+)?)(?!\.?\d)([^,;]*?)(?:(?<=\d)\.)?"
)
# Not "2e+1" or "2e-1", where e may be Euler's number: programs write two digits, or a capital.
_EXPONENT = re.compile(r"-?\d(?:\.(\d+))?(?:E|e(?=[-+]\d\d))([-+]?\d{1,3})")
_NUMBER = re.compile(r"\+?(-?)0*(\d+)(?:\.(\d*?)0*)?")
_LONGEST = 200


def respelled(gold: str) -> str:
    """A number in ASCII digits with a decimal point. Zero padding stays, and so does all that is not a number."""
    text = gold.translate(_ASCII)
    if len(text) > _LONGEST or not _DIGITS.fullmatch(text):
        return gold
    if _GROUPED.fullmatch(gold):
        text = re.sub("[ ']", "", text).replace(",", ".")
    if scientific := _EXPONENT.fullmatch(text):
        # This is how Excel writes a long integer to CSV: 1.23457E+17.
        if 4 <= len(scientific[1] or "") < int(scientific[2]) and int(scientific[2]) >= 11:
            raise Unusable(LOST_DIGITS)
        return as_text(Decimal(text))
    return re.sub(r"^(-?\d+)\.0$", r"\1", without_separators(text) if "." in text else text)


def with_decimal_point(gold: str) -> str:
    """What it is if its comma is the decimal sign: "1.250,5 kg" is "1250.5 kg"."""
    found = _COMMA_QUANTITY.fullmatch(gold.replace("{,}", ",")) if len(gold) <= _LONGEST else None
    if not found or not re.search("[.,]", found[2]):
        return gold
    number = re.sub("[. ]", "", found[2]).replace(",", ".")
    return respelled(found[1] + respelled(number) + found[3])


def without_separators(text: str) -> str:
    return text.replace(",", "") if _THOUSANDS.fullmatch(text) else text


def comparable(gold: str) -> str:
    """A form in which two spellings of one gold, such as "025" and "25.0", are equal."""
    text = re.sub(r"\s+|\$|\\(?:left|right|!)", "", without_separators(gold))
    if len(text) < _LONGEST and (number := _NUMBER.fullmatch(text)):
        return f"{number[1]}{number[2]}.{number[3] or ''}"
    return text.replace("\\dfrac", "\\frac").replace("\\tfrac", "\\frac")
