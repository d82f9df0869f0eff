"""The connection between the first node and another, on which silence means that the other end is lost."""

import socket
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any

SILENCE_SECONDS = 30


def authenticate(line: socket.socket, key: bytes, calling: bool) -> tuple[Connection, str]:
    """Both ends show that they know the key, before anything is unpickled. Also returns this end's address."""
    line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    address, connection = line.getsockname()[0], Connection(line.detach())
    for prove in (answer_challenge, deliver_challenge) if calling else (deliver_challenge, answer_challenge):
        prove(connection, key)
    return connection, address


class Link:
    def __init__(self, connection: Connection) -> None:
        self._connection, self._sending = connection, threading.Lock()
        self.lost: Future[str] = Future()
        """Says how, once `messages` has ended."""
        threading.Thread(target=self._send_heartbeats, daemon=True).start()

    def send(self, *message: Any) -> None:
        """A broken link shows in `messages`."""
        with self._sending, suppress(OSError):
            self._connection.send(message)

    def messages(self) -> Iterator[tuple[Any, ...]]:
        try:
            while self._connection.poll(SILENCE_SECONDS):
                if message := self._connection.recv():
                    yield message
            self.lost.set_result(f"it was silent for {SILENCE_SECONDS} s")
        except (EOFError, OSError):
            self.lost.set_result("its connection closed")

    def _send_heartbeats(self) -> None:
        while True:
            self.send()
            time.sleep(1)
