"""Grades completions: at once where exact rules decide, and in worker processes otherwise."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from functools import lru_cache
from typing import Self

from sgpo_core.cores import usable_cores
from sgpo_core.rewards.choice import chosen_letters, gold_letters
from sgpo_core.rewards.grade import Attempt, Grade, Verdict
from sgpo_core.rewards.math.compare import decide, normal_form
from sgpo_core.rewards.math.extract import final_answer
from sgpo_core.rewards.math.question import is_unworked
from sgpo_core.rewards.pool import Pool
from sgpo_core.rewards.verifier import Verifier

MAX_DEFAULT_WORKERS = 8
REMEMBERED_ANSWERS = 2**16


class Grader:
    def __init__(self, verifier: Verifier, workers: int | None = None) -> None:
        self.settings, self._function = verifier.settings, verifier.function
        self._pool = Pool(verifier, workers or min(usable_cores(), MAX_DEFAULT_WORKERS))
        # Remembering futures, not grades, also covers repeats that come while the first is still being judged.
        self._compare_once = lru_cache(REMEMBERED_ANSWERS)(self._compare)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Kills the workers. Futures that are still open are cancelled or fail."""
        self._pool.close()

    def verify_setup(self) -> None:
        """Raises InputError if the user's function cannot be loaded."""
        if self._function:
            self._pool.start_one()

    def submit(self, attempt: Attempt) -> Future[Grade]:
        """Never waits for a worker, and may be called from any thread. Equal answers share one future."""
        if not attempt.finished and not self.settings.grade_cut_off:
            return _done(Grade(Verdict.CUT_OFF, None))
        missing = Grade(Verdict.NO_ANSWER if attempt.finished else Verdict.CUT_OFF, None)
        if self.settings.verifier == "choice":
            letters = chosen_letters(attempt.completion, self.settings.extract, attempt.problem)
            return _done(Grade(Verdict.of(letters == gold_letters(attempt.gold)), letters) if letters else missing)
        answer = final_answer(attempt.completion, self.settings.extract, attempt.problem)
        if self._function:
            arguments = (attempt.completion, attempt.gold, attempt.columns)
            return self._pool.submit(arguments, normal_form(answer) if answer else None)
        if answer and attempt.problem and is_unworked(answer, attempt.gold, attempt.problem):
            return _done(Grade(Verdict.WRONG, normal_form(answer)))
        return self._compare_once(attempt.gold, answer) if answer else _done(missing)

    def grade(self, attempts: Iterable[Attempt]) -> list[Grade]:
        futures = [self.submit(attempt) for attempt in attempts]
        return [future.result() for future in futures]

    def accepts_golds(self, golds: Iterable[str]) -> list[bool]:
        """Whether each gold, given as a boxed answer, would earn a reward."""
        if self._function:
            return [True for _ in golds]
        golds = list(golds)
        # Most files hold few distinct golds.
        distinct = [gold for gold in dict.fromkeys(golds) if not gold.startswith(('{"', '[{"'))]  # no JSON objects
        grades = self.grade(Attempt(f"\\boxed{{{gold}}}", gold) for gold in distinct)
        accepted = {gold for gold, grade in zip(distinct, grades, strict=True) if grade.verdict is Verdict.RIGHT}
        return [gold in accepted for gold in golds]

    def equal_golds(self, pairs: Sequence[tuple[str, str]]) -> list[bool]:
        """Whether each of two golds is a right answer to the other. A user's function is not asked."""
        if self._function:
            return [False for _ in pairs]
        grades = self.grade(Attempt(f"\\boxed{{{one}}}", other) for pair in pairs for one, other in (pair, pair[::-1]))
        right = [grade.verdict is Verdict.RIGHT for grade in grades]
        return [one and other for one, other in zip(right[::2], right[1::2], strict=True)]

    def _compare(self, gold: str, answer: str) -> Future[Grade]:
        right = decide(gold, answer)
        if right is None:
            return self._pool.submit((gold, answer), normal_form(answer))
        return _done(Grade(Verdict.of(right), normal_form(answer)))


def _done(grade: Grade) -> Future[Grade]:
    future: Future[Grade] = Future()
    future.set_result(grade)
    return future
