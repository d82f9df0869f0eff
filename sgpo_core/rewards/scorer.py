"""The one protocol of all verifiers."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from sgpo_core.config.reward import VerifierSettings
from sgpo_core.plugins import UserFunction
from sgpo_core.rewards.grade import DIGITS, Attempt, Failure, Grade, Score, Verdict

_LONGEST_VOTE = 200


@dataclass(frozen=True)
class ScorerOptions:
    """What a scorer starts with."""

    settings: VerifierSettings
    function: UserFunction | None
    is_added: bool
    setting: str
    """The one that names it, for messages."""
    workers: int | None
    verdicts: Path | None


class Scorer(ABC):
    """A kind of verifier. The class says what it is like, and an instance holds its processes or connections."""

    rules: ClassVar[int]
    """Raise it with any change that can alter a verdict or a normal form. Stored samples are then graded again."""
    has_rules: ClassVar[bool] = False
    """Whether it compares an answer with the gold by rules of ours, which can also check the golds."""
    gives_numbers: ClassVar[bool] = False
    """Whether its scores go by reward.score_range."""
    runs_programs: ClassVar[bool] = False
    needs_an_episode: ClassVar[bool] = False
    """Whether it scores what happened in one, finished or not, rather than a text."""
    scores_nothing: ClassVar[bool] = False

    def __init__(self, options: ScorerOptions) -> None:
        self.settings = options.settings
        self.range = options.settings.score_range if self.gives_numbers else (0.0, 1.0)
        self.lowest = self.range[0]

    @classmethod
    def identity(cls, settings: VerifierSettings) -> dict[str, Any]:
        """What else can change its verdicts, beside its rules."""
        return {}

    @abstractmethod
    def submit(self, attempt: Attempt) -> Future[Grade]: ...

    def scores(self, attempts: Sequence[Attempt]) -> Sequence[Future[Score]]:
        """Its bare numbers for attempts at one problem, if it can be one of reward.functions."""
        raise NotImplementedError

    def verify_setup(self) -> None:  # noqa: B027
        """Raises InputError if it cannot work."""

    def close(self) -> None: ...  # noqa: B027

    @property
    def reads_rows(self) -> bool:
        """Whether it may ask for anything of a row, and does without a gold."""
        return not self.has_rules

    @property
    def doubt(self) -> str | None:
        """About its set-up, from the answers so far."""
        return None

    @property
    def unkeyed_files(self) -> list[str]:
        """The data files that it has read so far, and that are in no key."""
        return []

    def grade_of(self, score: Score, answer: str | None) -> Grade:
        wrong, right = self.range
        if score is None:
            return Grade(Verdict.NOT_APPLICABLE, answer)
        if isinstance(score, Failure):
            if score.timed_out:
                return Grade(Verdict.TIMEOUT, answer, score=wrong)
            return Grade(Verdict.ERROR, answer, score.message)
        if (score := round(score, DIGITS)) >= right:
            return Grade(Verdict.RIGHT, answer, score=score)
        return Grade(Verdict.WRONG, answer, score=score, partial_credit=max((score - wrong) / (right - wrong), 0.0))

    def graded(self, score: Future[Score], answer: str | None) -> Future[Grade]:
        def pass_on(done: Future[Score]) -> None:
            try:
                grade.set_result(self.grade_of(done.result(), answer))
            except Exception as error:
                grade.set_exception(error)

        grade = Future[Grade]()
        score.add_done_callback(pass_on)
        return grade


def voting_form(text: str) -> str:
    """A long text goes by its hash, so that the grades stay small."""
    text = text.strip()
    return text if len(text) <= _LONGEST_VOTE else hashlib.sha256(text.encode(errors="replace")).hexdigest()
