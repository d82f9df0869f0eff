"""The multiple-choice verifier: which of the letters A to J a completion picks."""

import re

from sgpo_core.config.reward import Extraction
from sgpo_core.rewards.math.boxes import last_boxes
from sgpo_core.rewards.math.compare import MAX_ANSWER
from sgpo_core.rewards.math.extract import reply_of
from sgpo_core.rewards.math.markers import marked_statements

_DECORATION = re.compile(
    r"\\(?:text\w*|math\w+|[mf]box|boxed|bold\w*|bf|bm|rm|underline|q?quad|left|right|displaystyle)\b|\\[^a-zA-Z]"
    r"|[{}$*`\"“”]|(?<![a-zA-Z])_|_(?![\w{])|(?i:\b(?:the )?(?:option|choice|letter)s?\b:?)|选项?"
)
_LABEL = re.compile(
    r"(?i)^(?:(?:the|my|final|correct|right|best) ){0,3}(?:answers?(?: is| are)?\b|答案[是为]?) ?[:：=]? ?"
)
_JOINER = r"[\s,;/&、]|\b(?:and|or|maybe|perhaps|either)\b"
_ONLY_LETTERS = re.compile(rf"(?:{_JOINER}|[()\[\].:]|\b[A-Ja-j]\b)+")
_RUN = re.compile(r"(?=[A-J]{2})A?B?C?D?E?F?G?H?I?J?")
# What may follow a bare letter. "B cells", "I think" and E - 2 open with no choice.
_AFTER_CHOICE = re.compile(
    r"\W*$|[,;.:!)\]、，。：（](?![a-zA-Z])|[、，。]| \((?![a-z][,)])| ?[-–—] (?:[a-zA-Z]{3}|[A-Z][a-z])| ?[正是]"
    r"| (?:because|since|as|which|(?:is|seems|must be) (?:the |my )?(?:correct|right|best|true|answer|only|most))\b"
)
_REJECTED = re.compile(r"\W*is (?:wrong|incorrect|not (?:correct|right|it|the))\b")
_LEADING = re.compile(r"[(\[]([A-Ja-j])[)\]]|([A-Ja-j])[).:](?!\w)|(?P<bare>[A-J])(?![a-zA-Z\d_'.-])")
_ANOTHER = re.compile(r"(?:\b(?:or|and|maybe|perhaps|also)|[,/]) +\(?([A-J])(?:[).:]|\W*$| or\b)|\(([A-J])\)")
_CHANGE_OF_MIND = re.compile(
    r"\b(?:so|but|thus|therefore|hence|actually|rather|wait),?(?: it is| it's)? \(?([A-J])\W*$"
)
_REASON = re.compile(r"\b(?:because|since|as|not|while|whereas)\b")
_MENTION = re.compile(r"(?<![\w'°.-])(?:[B-HJ]|[AI](?! +(?!or\b|and\b|is\b)[a-z]))(?![\w'(-]| ?[=^+<>≈×·\\])")


def chosen_letters(completion: str, mode: Extraction, problem: str = "") -> str | None:
    """The letters in order, as in "B" or "AC". Guesses joined by "or" keep it, and so match no gold."""
    text = reply_of(completion, problem)
    boxes, boxes_end = last_boxes(text)
    boxes = [_LABEL.sub("", plain) if _LABEL.match(plain := _plain(box[:MAX_ANSWER])) else box for box in boxes]
    # A boxed value is a step on the way to the letter.
    choices = [box for box in boxes if _letters(box) or not re.search(r"[\d=^_]|\\(?!text)", box)]
    boxed = _letters(", ".join(choices))
    if mode == "boxed":
        return boxed
    # A line that opens "A:" is the first option, not a marker.
    text = re.sub(r"(?m)^([* ]{0,4}A\*{0,2}):(?! *\(?[A-J]\)?\.? *$)", r"\1)", text)
    for statement in marked_statements(text, follow_working=False):
        if (statement.start >= boxes_end or not choices) and (letters := _letters(statement.text)):
            return letters
    if choices:
        return boxed
    text = text[boxes_end:]
    *_, before, last = ["", "", *filter(str.strip, text.splitlines())]
    # The last of the question's options, copied out, is not a choice of it.
    if before and " ".join(f"{before} {last}".lower().split()) in " ".join(problem.lower().split()):
        return None
    last_line = _plain(last[-MAX_ANSWER:])
    if _ONLY_LETTERS.fullmatch(last_line) and (mode == "lenient" or not before):
        return _letters(last_line)
    if mode == "lenient":
        mentions = list(_MENTION.finditer(last_line))
        if any(_is_picked(last_line[: mention.start()], last_line[mention.end() :]) for mention in mentions):
            return " or ".join(sorted({mention[0] for mention in mentions}))
    return None


def gold_letters(gold: str) -> str | None:
    letters = _letters(gold)
    return None if letters is None or " or " in letters else letters


def _letters(statement: str) -> str | None:
    statement = _plain(statement[:MAX_ANSWER])
    if _RUN.fullmatch(statement):
        return statement
    if _ONLY_LETTERS.fullmatch(statement):
        letters = set(re.findall(r"\b[A-J]\b", statement.upper()))
        guessing = bool(re.search(r"\b(?:or|maybe|perhaps)\b|/", statement))
    elif leading := _LEADING.match(statement):
        rest = statement[leading.end() :]
        others = {*map("".join, _ANOTHER.findall(_REASON.split(rest)[0])), *_CHANGE_OF_MIND.findall(rest)}
        letters = {"".join(leading.groups("")).upper(), *others}
        if len(letters) == 1 and (_REJECTED.match(rest) or (leading["bare"] and not _AFTER_CHOICE.match(rest))):
            return None
        guessing = True
    else:
        return None
    return (" or " if guessing else "").join(sorted(letters)) or None


def _is_picked(before: str, after: str) -> bool:
    return bool(_AFTER_CHOICE.match(after)) and not (_REJECTED.match(after) or before.rstrip(" (").endswith("not"))


def _plain(text: str) -> str:
    return " ".join(_DECORATION.sub(" ", text).split())
