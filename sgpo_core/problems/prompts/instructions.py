"""Instructions on where to write the answer, such as "put it in a box".

"Express your answer as a common fraction" is part of a problem, and is not one of these.
"""

import re
from functools import lru_cache

# Up to the end of the sentence. Every repeat is bounded, so hostile text cannot make matching slow.
_CHARACTER = r"(?:(?![.!?](?:\s|$)|<\|)[^\n。])"
_NEAR = rf"{_CHARACTER}{{0,100}}?"
_REST = rf"{_CHARACTER}{{0,160}}[.!。]?"
_MARK = r"""(?:\\{0,2}boxed\b | \\fbox | \ba\ box\b | \#{4} | </?answer> | \banswer\**\ ?[:：](?!\s*[-\d(])
    | ["'“‘`](?:so\ |therefore,?\ )?the\ (?:final\ |correct\ )?answer\ is | ["'“‘`]A: | ["'“‘`]答案
    | \b(?:last|final|own|separate|new)\ line\b)"""
_STEPS = r"(?:let['’]?s\ )?(?:think|reason)\ step[\ -]by[\ -]step"
_LEAD = (
    rf"(?:(?:,\ )?\b(?:and|then|please|remember\ to|(?:make|be)\ sure\ to|you\ (?:must|should)|{_STEPS}),?\ ){{0,5}}"
)
_VERB = "put|place|write|give|output|provide|present|return|enclose|wrap|format|state|report|end|finish|conclude|mark"
_ANSWER = r"\b(?:answer|response|result|solution|reply|output)s?\b"

_INSTRUCTION = re.compile(
    rf"""{_LEAD}(?:
        \b(?:{_VERB}|express|show|include)\b (?:{_NEAR}{_ANSWER}|\ it\b(?!\ in\ a\ box)) {_NEAR}{_MARK}
      | \b(?:end|finish|conclude|answer|respond|reply|use)\ (?:(?:with|in|inside|within|using)\b{_NEAR})?{_MARK}
      | \bbox\ (?:your|the)\ (?:final\ )?answer
      | \b(?:on\ )?the\ (?:last|final)\ line\ of\ your\b
      | \b(?:your|the)\ (?:final\ )?{_ANSWER}\ (?:should|must)\b{_NEAR}{_MARK}
      | (?:请[^\n。？]{{0,20}})?[将把][^\n。？]{{0,10}}答案{_NEAR}{_MARK}
    ){_REST}""",
    re.IGNORECASE | re.VERBOSE,
)
# A quick first look, since most problems carry no instruction.
_HINT = re.compile(r"box|####|answer(?:>|\**\s?[:：]| is)| line|A:|答案", re.IGNORECASE)
_PREAMBLE = re.compile(
    r"""(?:please\ )?(?:solve|answer)\ (?:the\ following|this)\ (?:[a-z-]+\ ){0,2}(?:problem|question)
        (?:\ (?:step[\ -]by[\ -]step|[a-z]+ly|and),?){0,4}[.:]""",
    re.IGNORECASE | re.VERBOSE,
)
_CLOSING = re.compile(rf"\b(?:please\ )?{_STEPS}\.?\Z", re.IGNORECASE)


def has_instruction(text: str) -> bool:
    return without_instruction(text) != text


def without_instruction(text: str) -> str:
    """The text less its answer instructions; all else stays, spacing included."""
    return "\n".join(map(_cleared, text.split("\n")))


@lru_cache(maxsize=256)  # a wrapper's lines are the same in every problem
def _cleared(line: str) -> str:
    return _INSTRUCTION.sub("", line) if _HINT.search(line) else line


def unwrapped(text: str) -> str:
    """The bare problem: without answer instructions, "Solve the following problem" or "Think step by step"."""
    text = without_instruction(text).strip()
    start = opening.end() if (opening := _PREAMBLE.match(text)) else 0
    closing = _CLOSING.search(text, max(start, len(text) - 40))
    return text[start : closing.start() if closing else None].strip()
