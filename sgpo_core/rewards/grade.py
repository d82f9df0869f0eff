"""What goes into grading and what comes out."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Self, TypeVar

from sgpo_core.text import shortened

DIGITS = 12
"""Scores and their sums are rounded, or 0.1 + 0.2 would get a whole advantage over 0.3."""
T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Origin:
    """Where a problem comes from, and what else a reward function may ask of it."""

    stage: str = ""
    """The one that read it, which also knows its verifier."""
    source: str = ""
    place: str = ""
    """Names the problem in a message."""
    prefill: str = ""
    record: str | None = None
    """The whole row as the reader kept it, if any function reads it."""
    names: Sequence[str] = ()
    """Of the columns of all rows. One that this row lacks is None."""
    messages: Sequence[dict[str, Any]] = ()
    prompt_ids: Sequence[int] | None = ()
    """None where no model was asked, so that a function that needs them fails."""
    opens_thinking: bool = False
    """Whether the chat template ends the prompt with <think>."""


@dataclass(frozen=True, slots=True)
class Dialogue:
    """All that followed the prompt in an episode."""

    messages: Sequence[dict[str, Any]]
    text: str


@dataclass(frozen=True, slots=True)
class Failure:
    message: str
    timed_out: bool = False


class Logged(float):
    """A function's score, with what it told `log_metric` in that call."""

    metrics: Mapping[str, float]

    def __new__(cls, score: float, metrics: Mapping[str, float] = {}) -> Self:
        (logged := super().__new__(cls, score)).metrics = metrics
        return logged


Score = float | Failure | None
"""What a function or a judge made of an attempt. None says that the problem is not its task."""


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
    origin: Origin = Origin()
    tokens: Sequence[int] | None = ()
    steps_taken: int = 0
    """By the learner, where an added function is asked."""
    steps_planned: int = 1
    outcome: Score = None
    """Of an episode: its environment's own reward, or why it failed."""
    dialogue: Dialogue | None = None

    @property
    def whole_answer(self) -> str:
        return "<think>" * self.origin.opens_thinking + self.origin.prefill + self.completion

    @property
    def described(self) -> str:
        question = " ".join(self.problem.split())
        shown = [self.origin.place, question and repr(shortened(question, 80))]
        return ", ".join(filter(None, shown)) or f"the gold {self.gold[:80]!r}"


class Verdict(StrEnum):
    RIGHT = "right"
    WRONG = "wrong"
    NO_ANSWER = "no_answer"
    CUT_OFF = "cut_off"
    TIMEOUT = "timeout"
    ERROR = "error"
    NOT_APPLICABLE = "not_applicable"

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
    score: float | None = field(default=None, compare=False)
    """The verifier's own number, where it gives more than a verdict."""
    partial_credit: float = field(default=0.0, compare=False)
    """How far that score is on the way from wrong to right. A right answer has none."""
    metrics: Mapping[str, float] = field(default_factory=dict, compare=False)

    @property
    def reward(self) -> float:
        return float(self.verdict is Verdict.RIGHT) if self.score is None else self.score

    @property
    def credit(self) -> float:
        return (self.verdict is Verdict.RIGHT) + self.partial_credit


def metrics_of(score: Score) -> Mapping[str, float]:
    return score.metrics if isinstance(score, Logged) else {}


def done(result: T) -> Future[T]:
    (future := Future[T]()).set_result(result)
    return future
