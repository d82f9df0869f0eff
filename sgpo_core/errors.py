"""Failures whose message is written for the user, and shown without a traceback."""

from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, wait
from contextlib import suppress
from typing import Any


class SgpoError(Exception):
    """A run failed for a known reason. The command exits with 1."""


class InputError(SgpoError):
    """A setting, file or model is at fault. Never retried; the command exits with 2."""


class DownloadError(SgpoError):
    """A download failed in a way that may pass, so Prefect retries it."""


class FirstFailure(Future[Any]):
    """Done once any part of a worker group has failed. The other parts stop in its callbacks."""

    def report(self, failure: BaseException) -> None:
        with suppress(InvalidStateError):
            self.set_exception(failure)

    def check(self) -> None:
        if self.done():
            self.result()

    def result_of(self, future: Future[Any]) -> Any:
        """Waits for that future, unless a failure comes first."""
        wait([self, future], return_when=FIRST_COMPLETED)
        self.check()
        return future.result()
