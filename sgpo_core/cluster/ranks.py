"""Starts one process per rank, sends them calls, and ends them all when any of them fails."""

import socket
import tempfile
import threading
from collections.abc import Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from contextlib import suppress
from itertools import count
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from sgpo_core.cluster.layout import Layout
from sgpo_core.cluster.nodes import OTHER_NODES
from sgpo_core.cluster.processes import RankProcess
from sgpo_core.cluster.rank import CANCEL
from sgpo_core.errors import FirstFailure, SgpoError

Reply = tuple[int, str, Any]
"""The rank's place in its group, "item" or "done", and the value."""


class Ranks:
    def __init__(self, layout: Layout, logs: Path, failure: FirstFailure) -> None:
        logs.mkdir(parents=True, exist_ok=True)
        self._folder = tempfile.TemporaryDirectory(prefix="sgpo-ranks-", dir=logs if layout.nodes > 1 else None)
        # A file, because torch's TCP rendezvous listens on every interface.
        self.rendezvous = (Path(self._folder.name) / "rendezvous").absolute().as_uri()
        self._failure, nodes = failure, OTHER_NODES.get()
        self._processes: list[RankProcess] = []
        self._connections: list[Connection] = []
        self._numbers, self._sending = count(), threading.Lock()
        self._mailboxes: dict[int, SimpleQueue[Reply | None]] = {}
        if nodes.count > 1:
            nodes.lost.add_done_callback(lambda lost: failure.report(lost.exception() or SgpoError()))
        try:
            for place, rank in enumerate(layout.members):
                process, connection = nodes.launch(layout, rank, logs.absolute() / f"rank-{rank}.log")
                self._processes.append(process)
                self._connections.append(connection)
                process.ended.add_done_callback(lambda ended: failure.report(ended.result()))
                threading.Thread(target=self._read, args=(place, connection), daemon=True).start()
        finally:
            failure.add_done_callback(lambda _: self._stop())

    def call(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> Generator[Reply, None, None]:
        """Sends each rank its own arguments at once. The result yields replies until every rank is done."""
        number = next(self._numbers)
        self._mailboxes[number] = SimpleQueue()
        self._send(number, method, arguments)
        return self._replies(number)

    def cancel(self) -> None:
        """Ends the stream that the ranks are sending."""
        self._send(-1, CANCEL, [()] * len(self._connections))

    def close(self) -> None:
        self._failure.report(SgpoError("The worker group is closed."))
        wait([process.ended for process in self._processes])
        self._folder.cleanup()

    def _send(self, number: int, method: str, arguments: Sequence[tuple[Any, ...]]) -> None:
        for connection, own in zip(self._connections, arguments, strict=True):
            # A dead rank's process reports why it died.
            with self._sending, suppress(OSError):
                connection.send((number, method, own))

    def _replies(self, number: int) -> Generator[Reply, None, None]:
        busy = len(self._connections)
        try:
            while busy:
                self._failure.check()
                if reply := self._mailboxes[number].get():
                    busy -= reply[1] == "done"
                    yield reply
        finally:
            del self._mailboxes[number]

    def _read(self, place: int, connection: Connection) -> None:
        with suppress(EOFError, OSError):
            while True:
                number, kind, value = connection.recv()
                if kind == "failed":
                    # A rank that died breaks the others' collectives, and is the cause.
                    dead, _ = wait([process.ended for process in self._processes], 0.5, FIRST_COMPLETED)
                    self._failure.report(dead.pop().result() if dead else value)
                elif mailbox := self._mailboxes.get(number):
                    mailbox.put((place, kind, value))

    def _stop(self) -> None:
        for process, connection in zip(self._processes, self._connections, strict=True):
            process.kill()
            # This wakes whoever is stuck sending to or receiving from a lost node.
            with suppress(OSError), socket.fromfd(connection.fileno(), socket.AF_INET, socket.SOCK_STREAM) as same:
                same.shutdown(socket.SHUT_RDWR)
        for mailbox in list(self._mailboxes.values()):
            mailbox.put(None)
