"""The connection between the first node and another, on which silence means that the other end is lost."""

import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

_PULSE_SECONDS = 1
SILENCE_SECONDS = 30


class Link:
    def __init__(self, connection: Connection) -> None:
        self._connection, self._sending = connection, threading.Lock()
        threading.Thread(target=self._pulse, name="pulse", daemon=True).start()

    def send(self, *message: Any) -> None:
        """A broken link shows in `listen`."""
        with self._sending, suppress(OSError):
            self._connection.send(message)

    def listen(self, hear: Callable[..., None]) -> str:
        """Passes on each message, and the pulses as empty ones, until the other end is lost. Returns how."""
        try:
            while self._connection.poll(SILENCE_SECONDS):
                hear(*self._connection.recv())
        except (EOFError, ConnectionError):
            return "its connection closed"
        return f"it was silent for {SILENCE_SECONDS} s"

    def _pulse(self) -> None:
        while True:
            self.send()
            time.sleep(_PULSE_SECONDS)


def cut(connection: Connection) -> None:
    """Wakes whoever is stuck sending to or receiving from a lost node."""
    with suppress(OSError), socket.fromfd(connection.fileno(), socket.AF_INET, socket.SOCK_STREAM) as same:
        same.shutdown(socket.SHUT_RDWR)
