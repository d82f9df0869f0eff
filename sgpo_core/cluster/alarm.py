"""Spreads the first failure in a worker group to all of its parts."""

import threading
from collections.abc import Callable


class Alarm:
    def __init__(self) -> None:
        self.failure: BaseException | None = None
        self._listeners: list[Callable[[], None]] = []
        self._lock = threading.Lock()

    def listen(self, stop: Callable[[], None]) -> None:
        """`stop` is called once, from any thread."""
        with self._lock:
            if self.failure is None:
                self._listeners.append(stop)
                return
        stop()

    def ring(self, failure: BaseException) -> None:
        with self._lock:
            self.failure = self.failure or failure
            listeners, self._listeners = self._listeners, []
        for stop in listeners:
            stop()

    def check(self) -> None:
        if self.failure is not None:
            raise self.failure
