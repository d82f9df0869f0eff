"""Grades completions with a verifier, whatever its kind."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Self

from sgpo_core.rewards.grade import Attempt, Failure, Grade, Score, Verdict, done
from sgpo_core.rewards.scorer import ScorerOptions, voting_form
from sgpo_core.rewards.verifier import Verifier


class Grader:
    def __init__(self, verifier: Verifier, workers: int | None = None, verdicts: Path | None = None) -> None:
        """`verdicts` is the folder that keeps a judge's."""
        self.verifier, self.settings = verifier, verifier.settings
        options = ScorerOptions(
            verifier.settings, verifier.function, verifier.is_added, verifier.setting, workers, verdicts
        )
        self._scorer = verifier.kind(options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Kills the workers. Futures that are still open are cancelled or fail."""
        self._scorer.close()

    def verify_setup(self) -> None:
        """Raises InputError if the verifier cannot work, as when the user's function cannot be loaded."""
        self._scorer.verify_setup()

    @property
    def doubt(self) -> str | None:
        return self._scorer.doubt

    @property
    def unkeyed_files(self) -> list[str]:
        return self._scorer.unkeyed_files

    @property
    def reads_rows(self) -> bool:
        return self._scorer.reads_rows

    def submit(self, attempt: Attempt) -> Future[Grade]:
        """Never waits for a worker, and may be called from any thread. Equal answers may share one future."""
        if isinstance(attempt.outcome, Failure):
            return done(self._scorer.grade_of(attempt.outcome, voting_form(attempt.completion)))
        if attempt.outcome is not None and not self._scorer.needs_an_episode:
            return done(
                Grade(Verdict.ERROR, None, f"the agent returned a reward, but {self.verifier.label} grades text.")
            )
        takes_any = self.settings.grade_cut_off or self._scorer.needs_an_episode or self._scorer.scores_nothing
        if not (attempt.finished or takes_any):
            return done(Grade(Verdict.CUT_OFF, None, score=self._scorer.lowest))
        return self._scorer.submit(attempt)

    def scores(self, attempts: Sequence[Attempt]) -> Sequence[Future[Score]]:
        """A function's or a judge's own, for attempts at one problem. A batched function gets them in one call."""
        return self._scorer.scores(attempts)

    def grade(self, attempts: Iterable[Attempt]) -> list[Grade]:
        futures = [self.submit(attempt) for attempt in attempts]
        return [future.result() for future in futures]

    def accepts_golds(self, golds: Iterable[str]) -> list[bool]:
        """Whether each gold, given as a boxed answer, would earn a reward."""
        if not self.verifier.has_rules:
            return [True for _ in golds]
        golds = list(golds)
        # Most files hold few distinct golds.
        distinct = [gold for gold in dict.fromkeys(golds) if not gold.startswith(('{"', '[{"'))]  # no JSON objects
        grades = self.grade(Attempt(f"\\boxed{{{gold}}}", gold) for gold in distinct)
        accepted = {gold for gold, grade in zip(distinct, grades, strict=True) if grade.verdict is Verdict.RIGHT}
        return [gold in accepted for gold in golds]

    def equal_golds(self, pairs: Sequence[tuple[str, str]]) -> list[bool]:
        """Whether each of two golds is a right answer to the other. A user's function is not asked."""
        if not self.verifier.has_rules:
            return [False for _ in pairs]
        grades = self.grade(Attempt(f"\\boxed{{{one}}}", other) for pair in pairs for one, other in (pair, pair[::-1]))
        right = [grade.verdict is Verdict.RIGHT for grade in grades]
        return [one and other for one, other in zip(right[::2], right[1::2], strict=True)]
