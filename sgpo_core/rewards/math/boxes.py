"""The last \\boxed{…} of a completion, with the boxes that belong to it."""

import re
from collections import deque
from typing import NamedTuple

from sgpo_core.rewards.math.brackets import closing

MAX_JOINED = 64
MAX_GAP = 80

_BOX = re.compile(r"(?:\\boxed|\\fbox|\\framebox|(?<=\x08)oxed)(?![a-zA-Z])\s{0,8}")
_UNBRACED = re.compile(r"[^\s$]{1,100}")
_PLACEHOLDER = re.compile(r"(?:\\(?:text|[lc]?dots|q?quad|phantom)|your|final|answer|here|[\W_])*", re.IGNORECASE)
# Any word before an empty box speaks of it, except those that lead to a result.
_TALK_BEFORE = re.compile(
    r"(?:\b(?!(?:is|are|be|equals?|gets?|gives?|so|thus|hence|therefore|or|and|answer)\b)[a-z]+|format\w*(?::| is)"
    r"|[在用入])[ $`'\"\\(*]*$",
    re.IGNORECASE,
)
_TALK_AFTER = re.compile(r"[ $`'\"\\)*]*(?:(?!because|since)[a-z]{2,}\b|[中里内])")
_LAYOUT = re.compile(r"\\(?:text\w{0,6}|mbox|q?quad|item|[()\[\],;! \\])|[${}*&~]|^\s*(?:[-•]|\d{1,2}[.)])\s", re.M)
_NAME = re.compile(r"(?<![\w\\])(\\?[a-zA-Z](?:_\{?\w\}?)?) ?= ?\$?$")
_JOINS = re.compile(r"\b(?:and|or)\b|[,;，、和或]|^\W*$|^\W*\w{1,3}\s*=\s*$")
_GUESS = re.compile(r"^\W*(?:or|(?:it (?:could|might|may) (?:also )?be)|maybe|perhaps|possibly|alternatively)\b", re.I)
# Words that lead from one result to a later or better one.
_MOVES_ON = re.compile(
    r"""[.!?。](?:\s|$)|\b(?:so|thus|therefore|hence|then|but|wait|no|not|actually|instead|rather|sorry|oops|mean
    |wrong|correct\w*|final\w*|answer|result|total|sum|which|giv\w+|get\w*|yield\w*|after|i\.e)\b""",
    re.VERBOSE | re.IGNORECASE,
)


class _Box(NamedTuple):
    start: int
    end: int
    content: str


def last_boxes(text: str) -> tuple[list[str], int]:
    """Their contents, and where they end. A last box that is empty or never closed has the content ''."""
    boxes: deque[_Box] = deque(maxlen=MAX_JOINED)
    position = 0
    while match := _BOX.search(text, position):
        if text.startswith("{", match.end()):
            end = closing(text, match.end())
            if end is None:
                # An unclosed box swallows the rest of the text, where a good one may still follow.
                position = text.rfind("\\boxed{", match.end())
                if position < 0:
                    return [""], len(text)
                boxes.clear()
                continue
            box = _Box(match.start(), end + 1, text[match.end() + 1 : end].strip())
        elif token := _UNBRACED.match(text, match.end()):
            box = _Box(match.start(), token.end(), token[0].rstrip(".,"))
        else:
            box = _Box(match.start(), match.end(), "")
        if not _is_mention(text, box):
            boxes.append(box)
        position = box.end
    if not boxes or not boxes[-1].content:
        return ([""], boxes[-1].end) if boxes else ([], 0)

    group = [boxes.pop()]
    while boxes and _joined(text[boxes[-1].end : group[0].start]):
        group.insert(0, boxes.pop())
    if len({box.content for box in group}) == 1:
        return [group[0].content], group[-1].end
    return list(dict.fromkeys(_with_name(text, box) for box in group if box.content)), group[-1].end


def _is_mention(text: str, box: _Box) -> bool:
    """Whether a box that holds nothing is talked about ("within \\boxed{}"), rather than given as the answer."""
    if not (
        _PLACEHOLDER.fullmatch(box.content) or re.fullmatch(r"\\boxed(?: [a-z]{2,})?\W*", text[box.start : box.end])
    ):
        return False
    return bool(_TALK_BEFORE.search(text[max(0, box.start - 24) : box.start]) or _TALK_AFTER.match(text, box.end))


def _joined(gap: str) -> bool:
    if len(gap) > 2 * MAX_GAP:
        return False
    gap = " ".join(_LAYOUT.sub(" ", gap).split())
    if len(gap) > MAX_GAP or gap.startswith(("=", "\\approx")):
        return False
    if _GUESS.search(gap) and len(gap) <= MAX_GAP // 2:
        return not re.search(r"\b(?:rather|actually)\b", gap)
    return not gap.strip(". ") or (bool(_JOINS.search(gap)) and not _MOVES_ON.search(gap))


def _with_name(text: str, box: _Box) -> str:
    """Keeps the names of `x = \\boxed{3}` and `y = \\boxed{8}`."""
    name = _NAME.search(text[max(0, box.start - 12) : box.start])
    return f"{name[1]} = {box.content}" if name and "=" not in box.content else box.content
