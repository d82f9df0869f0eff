"""Finds a completion's final answer, in time linear in its length. The gold plays no part."""

import re

from sgpo_core.config.reward import Extraction
from sgpo_core.rewards.math.boxes import boxed_answer
from sgpo_core.rewards.math.compare import MAX_ANSWER
from sgpo_core.rewards.math.markers import marked_statements

# The last number is read with this much text before it.
CONTEXT = 200

_MATH = r"\$(?=\S)[^$\n]+(?<=\S)\$(?!\d)|\\\(.+?\\\)|\\\[.+?\\\]"
_DIGITS = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
_SIGN = r"(?:(?<![\w)}])[-−])?"
_NUMBER = rf"{_SIGN}(?:\\?\$-?)?{_DIGITS}(?:[eE][+-]?\d+|/\d+|:\d\d| \d+/\d+)?(?: ?\\?%| (?:[mb]illion|thousand))?"
# A formula is taken whole, so that the last number of 2\sqrt{3} is not 3.
_FORMULA = r"(?<!\S)(?=\S*(?:\\[a-zA-Z]|[\^√π]))(?=\S*\d)[^\s=]+(?!\S*=)"
_QUANTITY = re.compile(rf"{_MATH}|{_FORMULA}|{_NUMBER}")
_REASON = re.compile(r",? +(?:because|since|as|which|when|where|so|given)\b.*| \((?!or\b)[a-z.]{2,} .*", re.IGNORECASE)
_LEAD_IN = re.compile(r"(?i)^(?:(?:therefore|thus|then|just|simply|indeed|exactly|equal to|approximately|about),? )+")
_PROSE = re.compile(r"(?<![\\\w{])[a-zA-Z']{2,},? +[a-zA-Z']{2,}\b|^\W*[a-zA-Z]+ [a-z]{2,}\b")
_DOUBT = re.compile(
    r"\b(?:not|never|cannot|or|either|between|than|least|most|maybe|perhaps|if|unless|wrong|incorrect)\b|n't", re.I
)
_VERB = re.compile(r"\b(?:is|are|be|equals|was)\b|[:=]")
_UNFINISHED_SUM = re.compile(r"\W*\d+(?: ?(?:[-+*x×]|\\times) ?\d+)+\W*")
_GUESS_GAP = re.compile(r"[\s*]*(?:[,;]|,? *(?:or|maybe|perhaps|or maybe|or perhaps))?[\s*]*", re.IGNORECASE)
_LETTER_UNIT = re.compile(r"^([\d.,]+) ([mgshL])$")


def final_answer(completion: str, mode: Extraction) -> str | None:
    text = after_thinking(completion)
    answer = boxed_answer(text)
    if answer is None and mode != "boxed":
        answer = _marked_answer(text)
    if mode == "lenient" and answer != "" and (answer is None or _is_vague(answer, text)):
        answer = _last_number(text) or answer
    return answer if answer and len(answer) <= MAX_ANSWER else None


def after_thinking(completion: str) -> str:
    """What a reasoning model tries out while it thinks is not its answer."""
    return completion.rpartition("</think>")[2]


def _marked_answer(text: str) -> str | None:
    in_words = None
    for statement, labelled in marked_statements(text):
        # At the end of a sentence, ! is no factorial.
        answer = _gist(statement if labelled and " " not in statement else statement.removesuffix("!"))
        # "The answer is consistent" is no answer if another is given, but "The answer is Maria" may be the only one.
        if labelled or re.search(r"[\d\\$]", answer):
            return answer
        in_words = in_words or answer
    return in_words


def _gist(statement: str) -> str:
    """Cuts "She has 18 apples, because 9 * 2 = 18" down to its one quantity. Doubts stay in, and fail later."""
    if not re.search(r"\b(?:or|maybe|perhaps)\b", statement):
        statement = _REASON.sub("", statement)
    statement = _LEAD_IN.sub("", statement).strip()
    quantities = list(_QUANTITY.finditer(statement))
    if quantities and _PROSE.search(statement[: quantities[0].start()]) and not _DOUBT.search(statement):
        verbs = list(_VERB.finditer(statement, 0, quantities[-1].start()))
        stated = [quantity for quantity in quantities if not verbs or quantity.start() >= verbs[-1].end()]
        statement = statement[stated[0].start() :]
    # Outside mathematics, a spaced letter is a unit.
    return _LETTER_UNIT.sub(r"\1 \\text{\2}", statement)


def _is_vague(answer: str, text: str) -> bool:
    """Whether a marked answer names no result: it has no digit, or it only repeats the sum that was asked."""
    if "\\boxed" in text:
        return False
    return bool(_UNFINISHED_SUM.fullmatch(answer) or (_PROSE.search(answer) and not re.search(r"\d", answer)))


def _last_number(text: str) -> str | None:
    digit = re.search(r"\d", text[::-1])
    if digit is None:
        return None
    end = len(text) - digit.start()
    window = text[max(0, end - CONTEXT) : end + CONTEXT]
    quantities = [match for match in _QUANTITY.finditer(window) if re.search(r"\d", match[0])]
    if not quantities or (end > CONTEXT and quantities[-1].start() == 0):
        return None
    # "12, 18 or 20" is a list of guesses, not 20. Numbers on lines of their own are not joined.
    first = len(quantities) - 1
    while first and _continues_a_list(window, quantities[first - 1], quantities[first]):
        first -= 1
    return ", ".join(dict.fromkeys(match[0].rstrip(".,") for match in quantities[first:]))


def _continues_a_list(window: str, previous: re.Match[str], following: re.Match[str]) -> bool:
    gap = window[previous.end() : following.start()]
    return "\n" not in gap and bool(gap) and bool(_GUESS_GAP.fullmatch(gap))
