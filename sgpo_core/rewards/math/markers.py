"""Answers announced in words: "Answer:", "A:", "####", "the answer is" or <answer>."""

import re
from collections import deque
from collections.abc import Iterator

from sgpo_core.rewards.math.compare import MAX_ANSWER

# Only the last few markers are looked at, which bounds the work on a completion that repeats one for ever.
MAX_MARKERS = 8

_LABELS = (
    r"\banswers?[*_} ]{0,4}[:：=]|答案[是为]?[:：]|<answer>|^[#* ]{0,8}(?:final )?answer[* ]{0,4}\r?$"
    r"|^[* ]{0,4}(?-i:A)\*{0,2}:|(?<!#)####(?!#)"
)
_PHRASES = r"\b(?:answers? (?:to [a-z ]{1,30} )?(?:is|are|would be|should be|must be|will be))\b|答案[是为]"
_MARKER = re.compile(rf"(?P<label>{_LABELS})|{_PHRASES}", re.IGNORECASE | re.MULTILINE)
_HEADING = re.compile(r"\W*(?:step|case|part|method|solution|check|verif|explan|conclu|note)|\d+[.)] +[A-Z]", re.I)
_DISPLAY = re.compile(r"\$\$.+?\$\$|\\\[.+?\\\]", re.DOTALL)
_SENTENCE_END = re.compile(r"(?<!\b[ap]\.m)(?<!\bsq)(?<!\b[A-J])(?<!\.)\.(?=[*$]*(?:\s|$))|。|</answer>|<\|")
_SECOND_GUESS = re.compile(r"\W{0,8}(?:or|maybe|perhaps|possibly)\b([^\n]{1,40})", re.IGNORECASE)
_BULLETS = re.compile(r"(?:(?:[-*•]|\d{1,2}[.)]) [^\n]+(?:\n\s*|$)){2,}")


def marked_statements(text: str) -> Iterator[tuple[str, bool]]:
    """What follows each marker, the last first, and whether the marker was a label rather than a turn of speech."""
    for marker in reversed(deque(_MARKER.finditer(text), maxlen=MAX_MARKERS)):
        statement = _statement(text[marker.end() : marker.end() + MAX_ANSWER + 1])
        # In Markdown, #### also opens a heading.
        if marker[0] == "####" and (_HEADING.match(statement) or _is_title(statement, text, marker.end())):
            continue
        if statement:
            yield statement, bool(marker["label"])


def _is_title(statement: str, text: str, start: int) -> bool:
    return not re.search(r"\d", statement) and "\n" in text[start : start + MAX_ANSWER].strip()


def _statement(rest: str) -> str:
    rest = re.sub(r"^(?:[\s:：]|\*\*(?=[\s:])|__(?=\s)|\}(?=\s))+", "", rest)
    if display := _DISPLAY.match(rest):
        return display[0]
    if bullets := _BULLETS.match(rest):
        return ", ".join(line.split(maxsplit=1)[-1] for line in bullets[0].splitlines() if line.strip())
    line = rest.partition("\n")[0]
    statement = line[: end.start()] if (end := _SENTENCE_END.search(line)) else line
    guess = _SECOND_GUESS.match(rest, len(statement))
    return f"{statement} or {guess[1]}" if guess else statement.strip()
