"""Plain numbers as exact fractions, and the one place that decides what rounding is allowed."""

import re
from decimal import Decimal
from fractions import Fraction

# Python refuses to print integers of over 4,300 digits. Larger powers are left to the workers.
MAX_EXPONENT = 2000
MIN_ROUNDED_PLACES = 6
MIN_ROUNDED_DIGITS = 5

_DECIMAL = r"(?:\d+(?:\.\d+)?|\.\d+)"
_SCIENTIFIC = re.compile(rf"([+-]?{_DECIMAL})(?:\\cdot10\^\{{([+-]?\d+)\}})?")
_FRACTION = re.compile(rf"[+-]?(\d*)\\frac\{{(-?{_DECIMAL})\}}\{{(-?{_DECIMAL})\}}")
_QUOTIENT = re.compile(rf"[+-]?()({_DECIMAL})/(-?{_DECIMAL})")
_REPEATING = re.compile(r"[+-]?(\d*)\.(\d*)(?:\\(?:overline|bar)\{?(\d+)\}?|\((\d+)\)|\\dot\{(\d)\})")


def exact(text: str) -> Fraction | None:
    """The value of a squeezed integer, decimal, power-of-ten form, fraction, mixed number or repeating decimal."""
    if (decimal := _decimal(text)) is not None:
        return Fraction(decimal)
    sign = -1 if text.startswith("-") else 1
    if match := _FRACTION.fullmatch(text) or _QUOTIENT.fullmatch(text):
        whole, top, bottom = match.groups()
        if not Fraction(bottom) or (whole and not (top + bottom).isdigit()):
            return None
        return sign * (int(whole or 0) + Fraction(top) / Fraction(bottom))
    if match := _REPEATING.fullmatch(text):
        whole, fixed, period = match[1], match[2], match[3] or match[4] or match[5]
        tail = Fraction(int(period), 10 ** len(period) - 1)
        return Fraction(sign * (int(whole + fixed or 0) + tail), 10 ** len(fixed))
    return None


def rounding_slack(text: str) -> Fraction:
    """How far from a value this number may lie and still stand for it: its last place, if it is a long decimal."""
    decimal = _decimal(text)
    if decimal is None:
        return Fraction(0)
    _, digits, exponent = decimal.as_tuple()
    places = -int(exponent)
    if places < MIN_ROUNDED_PLACES or len(digits) < MIN_ROUNDED_DIGITS or decimal == int(decimal):
        return Fraction(0)
    # 0.30000000000000004 is a double printed in full, whose last digits are noise.
    noise = len(digits) - 15 if len(digits) in (16, 17) else 0
    return Fraction(10**noise, 10**places)


def close(gold: Fraction, answer: Fraction, slack: Fraction) -> bool:
    return gold == answer or abs(gold - answer) < slack


def allowed_slack(gold: str, answer: str) -> Fraction:
    """Two decimals of the same length are both exact: neither is a rounding of the other."""
    slacks = rounding_slack(gold), rounding_slack(answer)
    return Fraction(0) if slacks[0] == slacks[1] else max(slacks)


def _decimal(text: str) -> Decimal | None:
    match = _SCIENTIFIC.fullmatch(text)
    if not match or abs(int(match[2] or 0)) > MAX_EXPONENT:
        return None
    return Decimal(f"{match[1]}e{match[2] or 0}")
