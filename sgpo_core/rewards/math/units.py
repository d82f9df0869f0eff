"""Tells a quantity's unit from its value, and from words or variables that change the value."""

import re

from sgpo_core.rewards.math.notation import squeeze, unquote
from sgpo_core.rewards.math.words import NUMBER_WORD

# Each unit's spellings, in the singular. The first is its normal form.
_SPELLINGS = """
    mm millimeter millimetre; cm centimeter centimetre; m meter metre; km kilometer kilometre; nm nanometer;
    inch in inche; ft foot feet; yd yard; mi mile; mg milligram; g gram; kg kilogram kilo; lb pound; oz ounce;
    ml milliliter millilitre; l liter litre; gal gallon; ms millisecond; s sec second; min minute; h hr hour;
    yr year; ° deg degree; rad radian; $ dollar usd; € euro eur; £ gbp; ¥ yen yuan; ¢ cent; % percent pct percentage;
    c celsius; f fahrenheit; k kelvin; n newton; j joule; w watt; v volt; a amp ampere; hz hertz; pa pascal;
    kj; kw; ev; mol mole; am; pm; mi/h mph; km/h kph kmh kmph
"""
_UNITS = {word: group.split()[0] for group in _SPELLINGS.split(";") for word in group.split()}
_LETTER_UNITS = frozenset("mgshlLNJWVAKCF")
# Glued to a number, these are as likely a product of two variables.
_LOOK_LIKE_PRODUCTS = frozenset(["mg", "ms", "mi", "in", "nm", "pa", "ev", "kj", "kw", "hz", "yd"])
_POWERS = {"square": "^2", "sq": "^2", "squared": "^2", "cubic": "^3", "cu": "^3", "cubed": "^3"}
_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12, "千": 3, "万": 4, "亿": 8}
# A value followed by one of these is not simply that value.
_QUALIFIERS = re.compile(
    rf"""\b(?:or|and|not?|nor|n't|but|if|unless|except|maybe|perhaps|possibly|probably|either|wrong|incorrect|false
    |more|less|fewer|greater|larger|smaller|higher|lower|least|most|than|above|below|under|over|up|onwards?|etc
    |approx\w*|about|roughly|ish|plus|minus|negative|times(?=\ \w)|divided|factorial|power|root|mod\w{{0,3}}|pi
    |sqrt|sin|cos|tan|log|ln|exp|dozens?|hal(?:f|ves)|(?:third|fourth|fifth|sixth|eighth|tenth|hundredth)s?
    |hundreds?|thousands?|[mb]illions?|{NUMBER_WORD})\b|不[到止是对]|以[上下内]|[至约多半百万亿]|千(?![克米瓦])|左右""",
    re.VERBOSE | re.IGNORECASE,
)
_WORD = r"(?:[^\W\d_]+(?:['-][^\W\d_]{2,})?|[°%$€£¥¢])"
_TOKEN = re.compile(rf"({_WORD})(?: *\^\{{(-?\d)\}})?|(/)|\\cdot|[ (),]")
_CURRENCY = re.compile(r"([+-]?) ?(?:“?US”? ?)?([$€£¥]) ?(.+)")
_TAIL_START = re.compile(r"(?:(?<=[\d})])|(?<=\\pi)) ?\(? ?(?=[^\W\d_])|[“°%$€£¥¢]")
_ORDINAL = re.compile(r"(\d+) ?(?:\^\{ ?)?“?(?:st|nd|rd|th)\b”?(?: ?\})?")
_BASE = re.compile(r"([\dA-F.]*\d[\dA-F.]*) ?_\{ ?(\d+) ?\}")
_VARIABLE = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]")
_PRODUCT = re.compile(r"[^aeiou]+|.{1,2}|[abc]+|[abcd]{4}|[a-c]+[xyz]+|[uvw]+")
MAX_UNIT = 60


def split_unit(text: str, *, letters_are_units: bool = False) -> tuple[str, str]:
    """The value, and its unit in a normal form or ''. A bare letter is a variable unless the caller knows better."""
    if match := _BASE.fullmatch(text):
        return match[1], f"base {match[2]}"
    if match := _ORDINAL.match(text):
        text = match[1] + text[match.end() :]
    currency = ""
    if match := _CURRENCY.fullmatch(text):
        text, currency = match[1] + match[3], match[2]
    for start in _TAIL_START.finditer(text, max(1, len(text) - MAX_UNIT)):
        value, tail = text[: start.start()].rstrip(" ("), text[start.start() :]
        if not value.strip("+-(") or "“" in value or value.endswith(("/", "=", "\\")):
            break
        # The degrees of sin 30° belong to the argument.
        if re.search(r"\\(?:sin|cos|tan|cot|sec|csc)", value) and tail.startswith("°"):
            break
        scale, tail = _split_scale(tail)
        marked = letters_are_units or tail.lstrip(" (").startswith(tuple("“°%$€£¥¢"))
        if (marked or not _VARIABLE.search(value)) and (unit := _unit(tail, marked)) is not None:
            return value + scale, currency or unit
    return text, currency


def compatible(gold: str, answer: str) -> bool:
    """A unit may be left out or shortened ("years" for "years old"), but never swapped for another."""
    shorter, longer = sorted((gold, answer), key=len)
    return not shorter or shorter == longer or (longer.startswith(f"{shorter} ") and "/" not in longer)


def _split_scale(tail: str) -> tuple[str, str]:
    word = re.match(rf" ?“?({'|'.join(_SCALES)})(?![a-z]|(?<=千)[克米瓦])”?", tail, re.IGNORECASE)
    return (rf"\cdot10^{{{_SCALES[word[1].casefold()]}}}", tail[word.end() :]) if word else ("", tail)


def _unit(tail: str, marked: bool) -> str | None:
    words = re.sub(r"(?i)\bper cent\b", "percent", unquote(tail).replace(".", ""))
    tokens = list(_TOKEN.finditer(words))
    if sum(len(token[0]) for token in tokens) != len(words) or _QUALIFIERS.search(words):
        return None
    # Outside the marks of text, a lone letter is a variable: 5 “cm” x.
    if "“" in tail and _VARIABLE.search(re.sub("“[^”]*”", "", tail)):
        return None
    names = [token[1] for token in tokens if token[1]]
    marked = marked or squeeze(words).startswith("m/s")
    if names and not _opens_a_unit(names[0], marked, spaced=tail.startswith(" ")):
        return None
    return _normal_form(tokens)


def _opens_a_unit(word: str, marked: bool, spaced: bool) -> bool:
    if not (word.isascii() and word[0].isalpha()):
        return True
    if len(word) == 1:
        return marked and word in _LETTER_UNITS
    if marked:
        return True
    if _singular(word) in _UNITS or word in _POWERS:
        return spaced or word.lower() not in _LOOK_LIKE_PRODUCTS
    return spaced and not _PRODUCT.fullmatch(word.lower())


def _normal_form(tokens: list[re.Match[str]]) -> str | None:
    parts: list[str] = []
    power = ""
    for token in tokens:
        word = _singular(token[1] or "")
        if token[3] or word == "per":
            parts.append("/")
        elif word in ("squared", "cubed"):
            if not parts:
                return None
            parts[-1] += _POWERS[word]
        elif word in _POWERS:
            power = _POWERS[word]
        elif word:
            parts.append(_UNITS.get(word, word) + (f"^{token[2]}" if token[2] else power))
            power = ""
    unit = " ".join(parts).replace(" / ", "/")
    # "Square units" says nothing about which.
    return "" if unit.startswith("unit") else unit


def _singular(word: str) -> str:
    word = word.lower()
    return word.removesuffix("s") if len(word) > 2 else word
