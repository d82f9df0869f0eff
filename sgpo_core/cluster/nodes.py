"""The other nodes of a job, as the first node sees them. They start and end ranks when it says so."""

import signal
import socket
import threading
from concurrent.futures import Future
from contextlib import suppress
from contextvars import ContextVar
from itertools import count
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any

from sgpo_core.cluster.alarm import Alarm
from sgpo_core.cluster.link import Link, cut
from sgpo_core.cluster.network import LOOPBACK
from sgpo_core.cluster.processes import Launch
from sgpo_core.errors import SgpoError

JOIN_SECONDS = 300


class _RemoteProcess:
    def __init__(self, link: Link, number: int) -> None:
        self._link, self._number = link, number
        self.connection: Future[Connection] = Future()
        self.status: Future[int] = Future()

    def poll(self) -> int | None:
        return self.status.result() if self.status.done() else None

    def wait(self) -> int:
        return self.status.result()

    def kill(self) -> None:
        self._link.send("kill", self._number)


class Nodes:
    """Without `listen`, it stands for a run on one host."""

    def __init__(self, total: int = 1) -> None:
        self.count, self.address = total, LOOPBACK
        """All nodes, and where the others reach this one."""
        self._links: dict[int, Future[Link]] = {node: Future() for node in range(1, total)}
        self._processes: dict[tuple[int, int], _RemoteProcess] = {}
        self._numbers, self._lost = count(), Alarm()
        self.gone: dict[int, threading.Event] = {node: threading.Event() for node in self._links}

    def listen(self, server: socket.socket, key: bytes) -> None:
        def accept() -> None:
            with suppress(OSError):
                while True:
                    threading.Thread(target=self._greet, args=(server.accept()[0], key), daemon=True).start()

        threading.Thread(target=accept, name="nodes", daemon=True).start()

    def await_all(self) -> None:
        for node, link in self._links.items():
            try:
                link.result(JOIN_SECONDS)
            except TimeoutError:
                raise SgpoError(f"Node {node} did not join within {JOIN_SECONDS} s. Its own output says why.") from None

    def report_to(self, alarm: Alarm) -> None:
        """Raises if a node is lost already."""
        if self.count > 1:
            self._lost.listen(lambda: alarm.ring(self._lost.failure or SgpoError()))
            self._lost.check()

    def launch(self, node: int, launch: Launch) -> tuple[_RemoteProcess, Connection]:
        link, number = self._links[node].result(), next(self._numbers)
        self._processes[node, number] = process = _RemoteProcess(link, number)
        self._lost.check()
        link.send("launch", number, launch)
        return process, process.connection.result()

    def dismiss(self, status: int) -> None:
        for node, link in self._links.items():
            if link.done():
                link.result().send("exit", status)
                self.gone[node].wait(5)

    def _greet(self, caller: socket.socket, key: bytes) -> None:
        """A node calls once for itself, and once for each rank that it starts."""
        caller.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        address, connection = caller.getsockname()[0], Connection(caller.detach())
        try:
            # Nothing is unpickled before the caller has shown that it knows the key.
            deliver_challenge(connection, key)
            answer_challenge(connection, key)
            node, number, host = connection.recv()
        except (AuthenticationError, AssertionError, EOFError, OSError):
            connection.close()
            return
        if number is not None:
            self._processes[node, number].connection.set_result(connection)
            return
        self.address, link = address, Link(connection)
        self._links[node].set_result(link)
        how = link.listen(lambda *message: self._hear(node, *message))
        self._lose(node, SgpoError(f"Node {node} ({host}) is lost: {how}. The same command resumes the run."))

    def _hear(self, node: int, *message: Any) -> None:
        if message:
            number, status = message
            self._processes[node, number].status.set_result(status)

    def _lose(self, node: int, failure: SgpoError) -> None:
        self._lost.ring(failure)
        for (owner, _), process in list(self._processes.items()):
            if owner == node and not process.status.done():
                process.status.set_result(-signal.SIGKILL)
                if process.connection.done():
                    cut(process.connection.result())
                else:
                    process.connection.set_exception(failure)
        self.gone[node].set()


_ONE_HOST = Nodes()
OTHER_NODES = ContextVar("nodes", default=_ONE_HOST)
"""Set by the command, since a flow's parameters cannot carry connections."""
