"""Grades completions: at once where exact rules decide, and otherwise in worker processes or by a judge."""

import hashlib
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Self

from sgpo_core.cores import usable_cores
from sgpo_core.rewards.choice import chosen_letters, gold_letters
from sgpo_core.rewards.code.grader import CodeGrader
from sgpo_core.rewards.grade import DIGITS, Attempt, Failure, Grade, Origin, Score, Verdict
from sgpo_core.rewards.math.compare import decide, normal_form
from sgpo_core.rewards.math.extract import final_answer, reply_of
from sgpo_core.rewards.math.question import is_unworked
from sgpo_core.rewards.pool import Pool
from sgpo_core.rewards.verifier import Verifier

if TYPE_CHECKING:
    from sgpo_core.rewards.judge import Judge

MAX_DEFAULT_WORKERS = 8
REMEMBERED_ANSWERS = 2**16
_LONGEST_VOTE = 200


class Grader:
    def __init__(self, verifier: Verifier, workers: int | None = None, verdicts: Path | None = None) -> None:
        """`verdicts` is the folder that keeps a judge's."""
        self.verifier, self.settings = verifier, verifier.settings
        self._pool = Pool(verifier, workers or min(usable_cores(), MAX_DEFAULT_WORKERS))
        self._code = CodeGrader(self.settings, workers or usable_cores()) if verifier.runs_programs else None
        # Remembering futures, not grades, also covers repeats that come while the first is still being judged.
        self._compare_once = lru_cache(REMEMBERED_ANSWERS)(self._compare)
        self._judge: Judge | None = None
        if self.settings.verifier == "judge":
            # The client takes a second to import.
            from sgpo_core.rewards import judge

            self._judge = judge.Judge(self.settings.judge, verdicts)
        self._range = self.settings.score_range if verifier.gives_numbers else (0.0, 1.0)
        self._lowest = self._code.lowest if self._code else self._range[0]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Kills the workers. Futures that are still open are cancelled or fail."""
        self._pool.close()
        if self._code:
            self._code.close()
        if self._judge:
            self._judge.close()

    def verify_setup(self) -> str | None:
        """Raises InputError if the user's function cannot be loaded. Returns what they should know of it."""
        if self._judge:
            self._judge.require_key()
        if self._code:
            self._code.verify_setup()
        return self._pool.traits().get("warning") if self.verifier.function else None

    @property
    def doubt(self) -> str | None:
        """About its set-up, from the answers so far."""
        return self._code.doubt if self._code else None

    @property
    def reads_rows(self) -> bool:
        """Whether it may ask for anything of a row, and does without a gold."""
        return bool(self._pool.traits()["by_name"]) if self.verifier.function else not self.verifier.has_rules

    def submit(self, attempt: Attempt) -> Future[Grade]:
        """Never waits for a worker, and may be called from any thread. Equal answers share one future."""
        if isinstance(attempt.outcome, Failure) or self.settings.verifier == "environment":
            return _done(_grade(attempt.outcome, _voting_form(attempt.completion), *self._range))
        if not attempt.finished and not self.settings.grade_cut_off:
            return _done(Grade(Verdict.CUT_OFF, None, score=self._lowest))
        if self._code:
            return self._code.submit(attempt)
        missing, text = Grade(Verdict.NO_ANSWER if attempt.finished else Verdict.CUT_OFF, None), attempt.whole_answer
        if self.settings.verifier == "choice":
            letters = chosen_letters(text, self.settings.extract, attempt.problem)
            return _done(Grade(Verdict.of(letters == gold_letters(attempt.gold)), letters) if letters else missing)
        answer = final_answer(text, self.settings.extract, attempt.problem)
        if self.verifier.gives_numbers:
            # Where a task marks no answer, equal texts vote together.
            whole = _voting_form(text) if self.reads_rows else None
            return self._graded(self.scores([attempt])[0], normal_form(answer) if answer else whole)
        if self.settings.verifier == "gym":
            if not (answer := _tagged(reply_of(text, attempt.problem)) or answer):
                return _done(missing)
            return self._graded(self._pool.submit([(answer, attempt.origin.record)], attempt.described)[0], answer)
        if answer and attempt.problem and is_unworked(answer, attempt.gold, attempt.problem):
            return _done(Grade(Verdict.WRONG, normal_form(answer)))
        return self._compare_once(attempt.gold, answer) if answer else _done(missing)

    def scores(self, attempts: Sequence[Attempt]) -> Sequence[Future[Score]]:
        """A function's or a judge's own, for attempts at one problem. A batched function gets them in one call."""
        if self._judge:
            return self._judge.submit(attempts)
        problem = attempts[0].described
        if not self.reads_rows:
            attempts = [
                replace(attempt, origin=Origin(source=attempt.origin.source), tokens=()) for attempt in attempts
            ]
        return self._pool.submit(attempts, problem)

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

    def _compare(self, gold: str, answer: str) -> Future[Grade]:
        right = decide(gold, answer)
        if right is None:
            return self._graded(self._pool.submit([(gold, answer)], f"the gold {gold[:80]!r}")[0], normal_form(answer))
        return _done(Grade(Verdict.of(right), normal_form(answer)))

    def _graded(self, score: Future[Score], answer: str | None) -> Future[Grade]:
        def pass_on(done: Future[Score]) -> None:
            try:
                grade.set_result(_grade(done.result(), answer, *self._range))
            except Exception as error:
                grade.set_exception(error)

        grade = Future[Grade]()
        score.add_done_callback(pass_on)
        return grade


def _grade(score: Score, answer: str | None, wrong: float, right: float) -> Grade:
    if score is None:
        return Grade(Verdict.NOT_APPLICABLE, answer)
    if isinstance(score, Failure):
        return (
            Grade(Verdict.TIMEOUT, answer, score=wrong)
            if score.timed_out
            else Grade(Verdict.ERROR, answer, score.message)
        )
    score = round(score, DIGITS)
    share = (score - wrong) / (right - wrong)
    if score >= right:
        return Grade(Verdict.RIGHT, answer, score=score)
    return Grade(Verdict.WRONG, answer, score=score, partial_credit=max(share, 0.0))


def _voting_form(text: str) -> str:
    """A long text goes by its hash, so that the grades stay small."""
    text = text.strip()
    return text if len(text) <= _LONGEST_VOTE else hashlib.sha256(text.encode(errors="replace")).hexdigest()


def _tagged(reply: str) -> str | None:
    """What the last <answer> holds. Of several, the earlier ones may be quotes of the instruction."""
    _, opened, rest = reply.rpartition("<answer>")
    return rest.partition("</answer>")[0].strip() if opened else None


def _done(grade: Grade) -> Future[Grade]:
    future: Future[Grade] = Future()
    future.set_result(grade)
    return future
