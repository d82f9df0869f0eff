"""Grades programs side by side."""

import hashlib
import json
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import lru_cache, partial

from sgpo_core.config.reward import VerifierSettings
from sgpo_core.errors import InputError
from sgpo_core.problems.cleaning.suites import Suite, suite_of
from sgpo_core.problems.problem_set import Needs
from sgpo_core.rewards.code.extract import completed, program_in
from sgpo_core.rewards.code.sandbox import Sandbox, SandboxError, require_sandbox
from sgpo_core.rewards.code.speed import NOT_COMPILED, speed_reward
from sgpo_core.rewards.code.testing import Result, for_tests, missing_command, run_tests
from sgpo_core.rewards.grade import DIGITS, Attempt, Grade, Verdict


@lru_cache(maxsize=64)
def _suite(record: str) -> Suite:
    row = json.loads(record)
    return suite_of(row["columns"], row.get("wraps_results"))


def with_tests(needs: Needs, settings: VerifierSettings) -> Needs:
    return replace(needs, tests="streams" if settings.code.run else "any", reference=settings.code.score == "speed")


class CodeGrader:
    def __init__(self, settings: VerifierSettings, workers: int) -> None:
        self._settings, self._threads = settings, ThreadPoolExecutor(workers, "sgpo-code")
        self._tests_sandboxes: dict[int, Sandbox] = {}
        """One for each thread. They run no program, so they can serve many."""
        self._has_run = False
        self._complaint: str | None = None
        self.lowest = NOT_COMPILED if settings.code.score == "speed" else 0.0

    def verify_setup(self) -> None:
        require_sandbox(self._settings)
        if why := missing_command(self._settings):
            raise InputError(
                f"reward.code's command does not start in the sandbox ({why}). "
                "If it is installed outside /usr, add its folder to reward.sandbox.folders."
            )

    @property
    def doubt(self) -> str | None:
        """A wrong command looks like a model that cannot program."""
        if self._has_run or self._complaint is None or not self._settings.code.run:
            return None
        return f"No program has run yet, so check reward.code. The first said: {self._complaint.strip()[-400:]}"

    def submit(self, attempt: Attempt) -> Future[Grade]:
        return self._threads.submit(self._grade, attempt)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        while self._tests_sandboxes:
            self._tests_sandboxes.popitem()[1].close()

    def _grade(self, attempt: Attempt) -> Grade:
        try:
            suite = _suite(attempt.origin.record)
            if not (program := program_in(attempt.whole_answer, suite, self._settings.code.file)):
                return Grade(Verdict.NO_ANSWER if attempt.finished else Verdict.CUT_OFF, None, score=self.lowest)
            # The problem may come from a column that only the settings name.
            return self._run(program, replace(suite, statement=f"{attempt.problem}\n{suite.statement}"))
        except SandboxError as error:
            if sandbox := self._tests_sandboxes.pop(threading.get_ident(), None):
                sandbox.close()
            return Grade(Verdict.ERROR, None, f"No program could be tested on {attempt.described}: {error}.")

    def _run(self, program: str, suite: Suite) -> Grade:
        results = []

        def run(source: str) -> Result:
            results.append(result := run_tests(source, suite, self._settings, self._tests_sandbox))
            self._has_run |= result.complaint is None
            self._complaint = self._complaint or result.complaint
            return result

        # Equal programs vote together.
        answer = hashlib.sha256(program.strip().encode(errors="replace")).hexdigest()[:16]
        if self._settings.code.score == "speed":
            score, share = speed_reward(partial(run, program), partial(run, completed(suite.reference, suite))), 0.0
        elif (result := run(program)).is_right or self._settings.code.score == "all":
            score, share = float(result.is_right), 0.0
        else:
            score = share = round(result.passed / result.tests, DIGITS)
        last = results[-1]
        verdict = Verdict.TIMEOUT if last.is_late and not last.is_right else Verdict.of(last.is_right)
        return Grade(verdict, answer, score=score, partial_credit=share)

    def _tests_sandbox(self) -> Sandbox:
        if (thread := threading.get_ident()) not in self._tests_sandboxes:
            self._tests_sandboxes[thread] = Sandbox(for_tests(self._settings))
        return self._tests_sandboxes[thread]
