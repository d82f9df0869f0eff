"""Stops a run whose verifier fails so often that its rewards cannot be trusted."""

from collections import Counter
from collections.abc import Iterable

from sgpo_core.config.reward import VerifierSettings
from sgpo_core.errors import SgpoError
from sgpo_core.rewards.grade import Grade, Verdict

# This many failures are bad luck, however small the batch.
STRAY_FAILURES = 2


class Health:
    def __init__(self, settings: VerifierSettings) -> None:
        self._settings = settings
        self._counts: Counter[Verdict] = Counter()
        self._first_error: str | None = None

    def check(self, grades: Iterable[Grade]) -> None:
        """Adds these grades to those before, and raises if too many of them all are time-outs or errors."""
        for grade in grades:
            # Completions that never reached the verifier say nothing about its health.
            if grade.verdict not in (Verdict.CUT_OFF, Verdict.NO_ANSWER):
                self._counts[grade.verdict] += 1
                self._first_error = self._first_error or grade.error
        timeouts, errors, asked = self._counts[Verdict.TIMEOUT], self._counts[Verdict.ERROR], self._counts.total()
        share = self._settings.max_failure_share
        strays = STRAY_FAILURES if share > 0 and errors < asked else 0
        if timeouts + errors <= max(strays, share * asked):
            return
        message = f"Grading failed on {timeouts + errors} of {asked} answers"
        message += f" (time-outs: {timeouts}, errors: {errors}), over reward.max_failure_share = {share:g}."
        if timeouts:
            message += f" The time limit is reward.timeout_seconds = {self._settings.timeout_seconds:g}."
        if self._first_error:
            message += f" The first error was: {self._first_error}"
        raise SgpoError(message)
