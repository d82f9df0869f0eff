"""The other nodes of a job, as the first node sees them. They start and end ranks when it says so."""

import socket
import threading
from concurrent.futures import Future, wait
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from multiprocessing import AuthenticationError, Pipe
from multiprocessing.connection import Connection
from pathlib import Path

from sgpo_core.cluster.layout import Layout
from sgpo_core.cluster.link import Link, authenticate
from sgpo_core.cluster.network import LOOPBACK
from sgpo_core.cluster.processes import RankProcess, start_rank
from sgpo_core.errors import FirstFailure, SgpoError

JOIN_SECONDS = 300


class Nodes:
    """Without `listen`, it stands for a run on one host."""

    def __init__(self, total: int = 1) -> None:
        self.count, self.address = total, LOOPBACK
        """All nodes, and where the others reach this one."""
        self.lost = FirstFailure()
        self._links: dict[int, Future[Link]] = {node: Future() for node in range(1, total)}
        self._connections: dict[int, Future[Connection]] = {}
        self._ended: dict[int, dict[int, Future[SgpoError]]] = {node: {} for node in self._links}

    def listen(self, server: socket.socket, key: bytes) -> None:
        def accept() -> None:
            with suppress(OSError):
                while True:
                    threading.Thread(target=self._greet, args=(server.accept()[0], key), daemon=True).start()

        threading.Thread(target=accept, name="nodes", daemon=True).start()

    def await_all(self) -> None:
        wait(self._links.values(), JOIN_SECONDS)
        if late := [node for node, link in self._links.items() if not link.done()]:
            raise SgpoError(f"Node {late[0]} did not join within {JOIN_SECONDS} s. Its own output says why.")

    def launch(self, layout: Layout, rank: int, log: Path) -> tuple[RankProcess, Connection]:
        if not (node := rank // layout.ranks_per_node):
            ours, theirs = Pipe()
            return start_rank(layout, rank, log, theirs, self.address), ours
        link = self._links[node].result()
        self._connections[rank], self._ended[node][rank] = Future(), Future()
        link.send("launch", rank, layout, log)
        connection = self.lost.result_of(self._connections[rank])
        return RankProcess(self._ended[node][rank], partial(link.send, "kill", rank)), connection

    def dismiss(self, status: int) -> None:
        links = [link.result() for link in self._links.values() if link.done()]
        for link in links:
            link.send("exit", status)
        wait([link.lost for link in links], 5)

    def _greet(self, caller: socket.socket, key: bytes) -> None:
        """A node calls once for itself, and once for each rank that it starts."""
        try:
            connection, address = authenticate(caller, key, calling=False)
            node, rank, host = connection.recv()
        except (AuthenticationError, AssertionError, EOFError, OSError):
            return
        if rank is not None:
            self._connections[rank].set_result(connection)
            return
        self.address, link = address, Link(connection)
        self._links[node].set_result(link)
        for rank, end in link.messages():
            self._ended[node][rank].set_result(end)
        failure = SgpoError(f"Node {node} ({host}) is lost: {link.lost.result()}. The same command resumes the run.")
        self.lost.report(failure)
        for ended in list(self._ended[node].values()):
            if not ended.done():
                ended.set_result(failure)


_ONE_HOST = Nodes()
OTHER_NODES = ContextVar("nodes", default=_ONE_HOST)
"""Set by the command, since a flow's parameters cannot carry connections."""
