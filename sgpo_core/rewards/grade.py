"""What goes into grading and what comes out."""

from dataclasses import dataclass, field
from enum import StrEnum


@dataclass(frozen=True, slots=True)
class Attempt:
    completion: str
    gold: str
    finished: bool = True
    """False when the completion ran into the token limit."""
    columns: str = "{}"
    """The row's other columns as a JSON object, for a user's function."""
    problem: str = ""
    """The question, where it is known."""


class Verdict(StrEnum):
    RIGHT = "right"
    WRONG = "wrong"
    NO_ANSWER = "no_answer"
    CUT_OFF = "cut_off"
    TIMEOUT = "timeout"
    ERROR = "error"

    @classmethod
    def of(cls, right: bool) -> "Verdict":
        return cls.RIGHT if right else cls.WRONG


@dataclass(frozen=True, slots=True)
class Grade:
    verdict: Verdict
    answer: str | None
    """The extracted answer in a normal form, so that equal answers vote together."""
    error: str | None = field(default=None, compare=False)
    """The verifier's own message, when the verdict is ERROR."""
