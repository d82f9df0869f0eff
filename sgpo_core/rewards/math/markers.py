"""Answers announced in words: "Answer:", "A:", "####", "the answer is" or <answer>."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from sgpo_core.rewards.math.compare import MAX_ANSWER, decide, normal_form
from sgpo_core.rewards.math.prose import DOUBT, PROSE, QUANTITY, result_of
from sgpo_core.rewards.math.words import NUMBER_WORD

# Only the last few markers are looked at, which bounds the work on a completion that repeats one for ever.
MAX_MARKERS = 8

_LABELS = (
    r"\b(?:answers?|antwort|réponse|respuesta|resposta|risposta|ответ)[*_} ]{0,4}[:：=]|<answer>|【答案?】"
    r"|(?:(?<!解)答[案え]?[是为]?|정답)[* ]{0,3}[:：]|^[#* ]{0,8}(?:final )?answer[* ]{0,4}\r?$"
    r"|^[* ]{0,4}(?-i:A)\*{0,2}:|(?<!#)####(?!#)|\bfinal (?:result\**:|answer\** (?:[-–—] |(?=[\d$])))"
)
_PHRASES = (
    r"\b(?:answers?|correct (?:option|choice)) (?:to [a-z ]{1,30} )?(?:is|are|(?:would|should|must|will) be)\b"
    r"|答案[是为]|故选"
)
_MARKER = re.compile(rf"(?P<label>{_LABELS})|{_PHRASES}", re.IGNORECASE | re.MULTILINE)
_SUPPOSED = re.compile(
    r"\b(?:(?:if|whether|unless|suppos\w+|assum\w+|check\w*|verify\w*)(?: [a-z]+){0,3}|wrong|incorrect) $", re.I
)
_HEADING = re.compile(
    r"\W*(?:step|case|part|method|solution|check|verif|explan|conclu|note)|\d+[.)] +[A-Z][^.\n]*$", re.I | re.M
)
_DISPLAY = re.compile(r"\$\$.+?\$\$|\\\[.+?\\\]", re.DOTALL)
_SENTENCE_END = re.compile(
    r"(?<!\b[api]\.[me])(?<!\bsq|\bM[rs])(?<!\b[A-J])(?<!\.)\.(?=[*$]*(?:\s|$))|!(?= [A-Z][a-z])|。|\n"
)
_SECOND_GUESS = re.compile(r"\W{0,8}(?:or|maybe|perhaps|possibly)\b([^\n]{1,40})", re.IGNORECASE)
_BULLETS = re.compile(r"(?:(?:[-*•]|\d{1,2}[.)]) [^\n]+(?:\n\s*|$)){2,}")
_WORKING = re.compile(r"[^\W\d]{2,},? +[^\W\d]{2,}|[^\W\d]{2,} \$?\d[\d.,]* [^\W\d]{2,}|\d *=|[一-鿿]\d|^\W*step", re.I)
_NEW_QUESTION = re.compile(r"\W*(?:question|problem|q) ?\d*\**(?:[:：]|$)", re.IGNORECASE)
_AFTERWORD = re.compile(
    r"\W*(?:(?:(?P<reason>(?:this is|that is|that's) (?:because|since))|because|indeed|note|explanation|reason)\b"
    r"|(?P<check>(?:to |we can |let's )?(?:check|verif)|[检验][验算])|因为|解析)",
    re.IGNORECASE,
)
_HAS_VALUE = re.compile(rf"\d|\$[^$\s]|\b(?!one\b)(?:{NUMBER_WORD}|twice|double|half)\b")
_CONCLUSION = re.compile(r"\W*(?:(?:so|thus|therefore|hence|then|wait|actually|no)\b|所以|因此)", re.IGNORECASE)


class Statement(NamedTuple):
    text: str
    start: int
    labelled: bool
    """Whether its marker was a label, rather than a turn of speech."""


def marked_statements(text: str, *, follow_working: bool = True) -> Iterator[Statement]:
    """What follows each marker, the last first. Where that is several sentences of working, it is their end."""
    # Tags side by side are a list, as boxes are. Every character keeps its place.
    text = re.sub(r"</answer>\s*(?:,|or|and)?\s*<answer>", lambda gap: ",".ljust(len(gap[0])), text)
    for marker in islice(_markers(text), MAX_MARKERS):
        if _SUPPOSED.search(text[max(0, marker.start() - 40) : marker.start()]):
            continue
        block = re.split(r"(?i)</[a-z_]+>|<\|", text[marker.end() :], maxsplit=1)[0]
        block = re.sub(r"^(?:[\s:：]|\*\*(?=[\s:])|__(?=\s)|\}(?=\s))+", "", block)
        statement = _first_sentence(block[: MAX_ANSWER + 1])
        # In Markdown, #### also opens a heading.
        is_title = not re.search(r"\d", statement) and "\n" in block.strip()
        if marker[0] == "####" and (_HEADING.match(block[:MAX_ANSWER]) or is_title):
            continue
        if follow_working and marker["label"]:
            statement = _end_of_working(statement, block, tagged=marker[0].startswith("<"))
        if statement:
            yield Statement(statement[: MAX_ANSWER + 1], marker.start(), bool(marker["label"]))


def _markers(text: str) -> Iterator[re.Match[str]]:
    """From the end and a line at a time, since the last line usually settles it."""
    end = len(text)
    while end > 0:
        start = text.rfind("\n", 0, end)
        yield from reversed(list(_MARKER.finditer(text, start + 1, end)))
        end = start


def _first_sentence(block: str) -> str:
    if display := _DISPLAY.match(block):
        return display[0]
    if bullets := _BULLETS.match(block):
        return ", ".join(line.split(maxsplit=1)[-1] for line in bullets[0].splitlines() if line.strip())
    statement = _SENTENCE_END.split(block, maxsplit=1)[0]
    guess = _SECOND_GUESS.match(block, len(statement))
    return f"{statement} or {guess[1]}" if guess else statement.strip()


def _end_of_working(first: str, block: str, *, tagged: bool) -> str:
    """A value that stands alone is the answer. A sentence or a sum is only a step if more of them follow."""
    working = bool(_WORKING.search(re.sub(r"\\[a-zA-Z]+(?:\{[^{}]*\})?", " ", first)))
    if not (working or tagged):
        return first
    later: list[str] = []
    afterword, last = None, ""
    for sentence in _SENTENCE_END.split(block[len(first) :] if block.startswith(first) else block)[1:]:
        if _NEW_QUESTION.match(sentence):
            break
        afterword = afterword or _AFTERWORD.match(sentence)
        if _HAS_VALUE.search(sentence):
            last = sentence.strip()[: MAX_ANSWER + 1].removeprefix("- ")
            later += [] if afterword else [last]
    if later and (working or _CONCLUSION.match(later[-1]) or (re.search("[:=]", first) and PROSE.search(later[-1]))):
        answer = later[-1]
    else:
        # Further values in the tags are more of the answer, or more guesses.
        values = [value for value in later if value not in first and (value[0].isdigit() or not _WORKING.search(value))]
        answer = ", ".join([first, *values])
    rival = "" if last in answer else _rival(result_of(answer), last, afterword)
    return f"{result_of(answer)} or {rival}" if rival else answer


def _rival(result: str, last: str, afterword: re.Match[str] | None) -> str:
    """The other result that a block's last sentence states, if it does. Nothing tells which of the two is meant."""
    other = result_of(re.split(r"=|\b(?:because|since) ", last)[-1] if afterword else last.rpartition("=")[2].strip())
    if not afterword:
        differs = len(QUANTITY.findall(other)) == 1
    elif _CONCLUSION.match(last):
        differs = True
    elif afterword["check"]:
        differs = normal_form(result) not in map(normal_form, QUANTITY.findall(last))
    else:
        differs = not afterword["reason"] or bool(re.search(r"(?:=|\bis) ?\W{0,2}\d", last))
    # "Note that 5 is prime" only speaks of the result.
    mentions = QUANTITY.findall(other) == [result] and not DOUBT.search(other)
    return other if differs and not mentions and not decide(result, other) else ""
