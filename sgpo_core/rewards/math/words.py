"""Answers that are words. Read as algebra, Amy and May would be the same product."""

import re

from sgpo_core.rewards.math.notation import unquote

_PHRASE = re.compile(r"[^\W\d_]+(?:[ .'-]+[^\W\d_]{2,}| +[^\W\d_])*")
# Letters that stand for a product: bh, lwh, abc, xyz.
_PRODUCT = re.compile(r"(?!no$|on$)(?:[a-z]{2}|[^aeiouA-Z]+|[abc]{3}|[abcd]{4}|[uvw]{3}|[a-z][A-Z]\w?|\w(?:[ -]+\w)+)")
_NUMBERS = """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen
    seventeen eighteen nineteen twenty"""
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_NUMBER_WORDS = {word: value for value, word in enumerate(_NUMBERS.split())}
_NUMBER_WORDS |= {word: 10 * value for value, word in enumerate(_TENS.split(), 2)}
NUMBER_WORD = "|".join(_NUMBER_WORDS)
_NUMBER_WORDS |= {
    f"{ten} {one}": _NUMBER_WORDS[ten] + _NUMBER_WORDS[one] for ten in _TENS.split() for one in _NUMBERS.split()[1:10]
}


def as_words(text: str) -> str | None:
    """The words of tidy text in lower case, or None if it is mathematics."""
    bare = unquote(text).rstrip(".! ")
    if not _PHRASE.fullmatch(bare):
        return None
    if len(bare) == 1:
        # R and r are different variables, but choice (b) is choice B.
        return bare.lower() if bare in "ABCDabcd" or (text.startswith("“") and bare != "i") else None
    if "“" not in text and _PRODUCT.fullmatch(bare):
        return None
    return " ".join(bare.casefold().replace(".", "").replace("-", " ").split()).removeprefix("the ")


def spelled_number(text: str) -> str | None:
    value = _NUMBER_WORDS.get(unquote(text).lower().replace("-", " "))
    return None if value is None else str(value)
