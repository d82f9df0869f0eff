"""Holds back SIGTERM and Ctrl-C during training, until the weights are whole and saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, Self


class StopRequested(BaseException):
    """Raised where no update is under way."""


class StopSignals:
    """On leaving, passes the signal on to whoever handled it before. A second Ctrl-C is passed on at once."""

    def __init__(self) -> None:
        self._received: int | None = None
        self._abandon = False
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            # A script's background job ignores Ctrl-C, which is meant for the job in front.
            heeded = [each for each in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(each) != signal.SIG_IGN]
            self._previous = {number: signal.signal(number, self._handle) for number in heeded}
        return self

    def __exit__(self, *_: object) -> None:
        self._restore()
        if self._received is not None:
            signal.raise_signal(self._received)

    def check(self) -> None:
        if self._received is not None:
            raise StopRequested

    @contextmanager
    def abandoning(self) -> Iterator[None]:
        """For work that changes no weights, and can be dropped at once."""
        self._abandon = True
        try:
            self.check()
            yield
        finally:
            self._abandon = False

    def _handle(self, number: int, _: FrameType | None) -> None:
        if self._received is not None and number == signal.SIGINT:
            self._restore()
            raise KeyboardInterrupt
        self._received = number
        if self._abandon:
            self._abandon = False
            raise StopRequested

    def _restore(self) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
