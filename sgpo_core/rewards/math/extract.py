"""Finds a completion's final answer, in time linear in its length. The gold plays no part."""

import re
from collections import deque

from sgpo_core.config.reward import Extraction
from sgpo_core.rewards.math.boxes import last_boxes
from sgpo_core.rewards.math.compare import MAX_ANSWER, decide, normal_form
from sgpo_core.rewards.math.markers import Statement, marked_statements
from sgpo_core.rewards.math.numbers import exact
from sgpo_core.rewards.math.prose import DOUBT, PROSE, QUANTITY, has_second_answer, result_of
from sgpo_core.rewards.math.question import before_copies
from sgpo_core.rewards.math.words import NUMBER_WORD

# The last number is read with this much text before it.
CONTEXT = 200
# A shorter question could turn up inside an answer by chance.
MIN_QUOTED = 20

_THINKING = r"(?:(?:\w{1,8}:)?(?:think(?:ing)?|thoughts?)|reason(?:ing)?|analysis|reflection|scratch_?pad)"
_THINKING_MARK = re.compile(
    rf"[<◁\[]\|?(?:(?P<end>(?:(?:/|end_(?:of_)?){_THINKING}|inner_suffix) ?\|?[>▷\]]|channel\|>final|(?<=<)channel\|>)"
    rf"|(?:(?:(?:begin|start)_(?:of_)?)?{_THINKING}|inner_prefix|channel) ?\|?[>▷]"
    r"|(?:think(?:ing)?|thought|reasoning)\])(?!(?: ?(?:and )?</\w+>)?`? tags?\b)",
    re.IGNORECASE,
)
# Unlike thinking, these may follow the answer.
_COMMENTARY = re.compile(r"<(reasoning|analysis|reflection)>(?:(?!<\1>).)*?</\1>", re.DOTALL)
_NEXT_QUESTION = re.compile(r"^[#* ]{0,8}(?:Q|Question|Problem|Exercise|Human|User) ?\d*\**[:：]", re.MULTILINE)
_UNFINISHED_SUM = re.compile(r"\W*\d+(?: ?(?:[-+*x×]|\\times) ?\d+)+\W*")
# "12, 18 or 20" is a list of guesses, not 20. Numbers on lines of their own are not joined.
_GUESS_GAP = r"(?=[\s*,;a-zA-Z])(?:[^\S\n]|\*)*+(?i:[,;]? *(?:(?:or )?(?:maybe|perhaps)|or)|[,;])?(?:[^\S\n]|\*)*+"
_GUESSES = re.compile(rf"(?>{QUANTITY.pattern})(?:{_GUESS_GAP}(?>{QUANTITY.pattern}))*")
_ROUNDED = re.compile(r"\b(?:approx\w*|about|roughly|around)\b|≈|约", re.IGNORECASE)
_SPELLED = re.compile(rf"(?i)\W*(?!one of)((?:(?:{NUMBER_WORD}|negative|minus|hundred|thousand|million)\b[- ]?)+)")
_NO_VALUE = re.compile(r"(?i)\W*(?:no(?:ne| \w+)?|undefined|impossible|infinit\w+)\W*")
# "A multiple of 3" and "consistent with step 2" describe an answer. "Equal to 3" and "a total of 3" give one.
_DESCRIPTION = re.compile(
    r"(?!equal|\w+ (?:total|number|value)(?: of)? \W?\d)(?:an?|the|[a-z]+ (?:with|by|in|from|to|for|and)) "
)
_HEDGE = re.compile(r"(?:\b(?:or|maybe|perhaps|not)|\d\W?(?:,| and)) \W{0,2}\d|(?:或|不是)\d")
_OPTION = re.compile(r"(?:\W|\\[a-z]+)*(?:(?i:option|choice) \W*)?([A-E])\W*")


def final_answer(completion: str, mode: Extraction, problem: str = "") -> str | None:
    text = reply_of(completion, problem)
    boxes, boxes_end = last_boxes(text)
    answer = ", ".join(boxes) if boxes else None
    if mode != "boxed":
        # A base model may go on to set itself another question.
        answer = _marked_answer(_NEXT_QUESTION.split(text[boxes_end:], maxsplit=1)[0] if boxes else text, answer)
    if mode == "lenient" and not boxes and (answer is None or _is_vague(answer)):
        answer = _last_number(before_copies(text, problem) if problem else text) or answer
    return answer if answer and len(answer) <= MAX_ANSWER else None


def reply_of(completion: str, problem: str) -> str:
    """The completion without its thinking and its quotes of the question. Endless thinking leaves nothing."""
    text = completion.replace(problem.strip(), " ") if len(problem.strip()) >= MIN_QUOTED else completion
    return without_thinking(text)


def without_thinking(completion: str) -> str:
    # Without its special tokens, the start of a final channel reads "assistantfinal".
    text = _COMMENTARY.sub("\n", completion).replace("assistantfinal", "</think>")
    marks = deque(_THINKING_MARK.finditer(text), maxlen=1)
    if not marks:
        return text
    return text[marks[0].end() :].removeprefix("<|message|>") if marks[0]["end"] else ""


def _marked_answer(text: str, boxed: str | None) -> str | None:
    """The last marked answer of a text, which follows the box if there is one."""
    in_words = None
    for statement in marked_statements(text):
        # At the end of a sentence, ! is no factorial.
        whole = statement.labelled and " " not in statement.text
        answer = result_of(statement.text if whole else statement.text.removesuffix("!"))
        # A value and then the letter of its option are one answer.
        if boxed and re.search(r"\d", boxed) and (option := _OPTION.fullmatch(answer)):
            return f"({option[1]}) {boxed}"
        if boxed and not _replaces(boxed, statement, answer):
            continue
        # "The answer is consistent" is no answer if another is given, but "The answer is Maria" may be the only one.
        if boxed or statement.labelled or re.search(r"[\d\\$]", answer):
            return answer
        in_words = in_words or answer
    return in_words if boxed is None else boxed or in_words


def _replaces(boxed: str, statement: Statement, answer: str) -> bool:
    """Whether a later statement gives an answer of its own, rather than describes, repeats or rounds the boxed one."""
    if not re.search(r"\d", answer) and re.search(r"\b(?:above|boxed|the box)\b", statement.text):
        return False
    if not re.search(r"[\d\\$]", answer):
        if (spelled := _SPELLED.match(answer)) and answer not in ("negative", "minus"):
            return normal_form(spelled[1]) != normal_form(boxed)
        if re.search(r"\d|\\(?!text)", boxed):
            return bool(_NO_VALUE.fullmatch(answer))
        return len(answer.split()) <= 2 and bool(statement.labelled or re.match(r"\W*(?:[A-Z]|yes$|no$)", answer))
    stated = QUANTITY.findall(answer.rpartition("=")[2])
    if stated and _ROUNDED.search(statement.text) and _rounds_to(boxed, stated[-1]):
        return False
    if not PROSE.search(re.sub(r"\\text\w*\{[^{}]*\}", "", statement.text)):
        return True
    if not stated or decide(boxed, answer) or (len(stated) > 1 and decide(boxed, ", ".join(stated))):
        return False
    if _HEDGE.search(answer) or has_second_answer(answer):
        return True
    if not statement.labelled and (_DESCRIPTION.match(statement.text) or DOUBT.search(answer)):
        return False
    stated = QUANTITY.findall(answer.rpartition("=")[2].partition(", ")[0])
    return not any(decide(boxed, quantity) for quantity in stated[:1] + stated[-1:])


def _rounds_to(boxed: str, quantity: str) -> bool:
    """Only a worker could evaluate a box such as 2√3, so any decimal is taken for its rounding."""
    value, rounded = (exact(normal_form(text).removesuffix("%")) for text in (boxed, quantity))
    decimals = re.search(r"\.(\d+)", quantity)
    if value is None or rounded is None:
        return bool(value is None and decimals)
    scale = 100 if "%" in quantity and "%" not in boxed else 1
    return bool(abs(value * scale - rounded) * 10 ** len(decimals[1] if decimals else "") < 1 and value.denominator > 1)


def _is_vague(answer: str) -> bool:
    """Whether a marked answer names no result: it has no digit, or it only repeats the sum that was asked."""
    return bool(_UNFINISHED_SUM.fullmatch(answer) or (PROSE.search(answer) and not re.search(r"\d", answer)))


def _last_number(text: str) -> str | None:
    digit = re.search(r"\d", text[::-1])
    if digit is None:
        return None
    end = len(text) - digit.start()
    window = text[max(0, end - CONTEXT) : end + CONTEXT]
    lists = [match for match in _GUESSES.finditer(window) if re.search(r"\d", match[0])]
    if not lists or (end > CONTEXT and lists[-1].start() == 0):
        return None
    guesses = QUANTITY.findall(window, *lists[-1].span())
    return ", ".join(dict.fromkeys(guess.rstrip(".,") for guess in guesses if re.search(r"\d", guess)))
