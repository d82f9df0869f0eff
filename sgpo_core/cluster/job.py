"""A command under torchrun, with one process a node. The first node runs it, and the others host ranks for it."""

import json
import os
import secrets
import socket
import sys
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from pathlib import Path
from typing import Any

from sgpo_core.cluster.link import Link
from sgpo_core.cluster.nodes import JOIN_SECONDS, OTHER_NODES, Nodes
from sgpo_core.cluster.processes import LocalProcess
from sgpo_core.errors import InputError, SgpoError
from sgpo_core.lifetime import die_with_parent, leave_signals_to_parent
from sgpo_core.store.store import Store


def run_job(store: Path, command: Callable[[], int]) -> int:
    """Returns the command's exit status, on every node."""
    if os.environ["LOCAL_WORLD_SIZE"] != "1":
        raise InputError("sgpo starts the ranks of each node itself. Give torchrun --nproc-per-node 1.")
    die_with_parent(os.getppid())
    node, nodes = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if nodes == 1:
        return command()
    from torch.distributed.rendezvous import rendezvous

    key_values = next(rendezvous("env://", timeout=timedelta(seconds=JOIN_SECONDS)))[0]
    entry = f"sgpo-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    if node:
        return _Host(node, store, **json.loads(key_values.get(entry))).serve()
    return _lead(Nodes(nodes), store, lambda invitation: key_values.set(entry, json.dumps(invitation)), command)


def _lead(nodes: Nodes, store: Path, invite: Callable[[dict[str, Any]], None], command: Callable[[], int]) -> int:
    # Anyone can read torchrun's key-value store, so the key goes through sgpo's, readable by this user alone.
    key, ticket, status = secrets.token_bytes(32), f"job-{secrets.token_hex(8)}.key", 1
    with Store(store).explaining_disk_errors():
        Store(store).create()
        (path := store / "locks" / ticket).touch(0o600)
        path.write_bytes(key)
    with socket.create_server((_listening_address(), 0)) as server:
        try:
            try:
                nodes.listen(server, key)
                invite({"port": server.getsockname()[1], "ticket": ticket})
                nodes.await_all()
            finally:
                path.unlink()
            OTHER_NODES.set(nodes)
            return (status := command())
        finally:
            nodes.dismiss(status)


def _listening_address() -> str:
    name = os.environ["MASTER_ADDR"]
    address = socket.gethostbyname(name)
    # Many hosts resolve their own name to loopback, where no other node could reach them.
    return "" if address.startswith("127.") and name not in ("localhost", address) else address


class _Host:
    def __init__(self, node: int, store: Path, port: int, ticket: str) -> None:
        self._node, self._port = node, port
        try:
            self._key = (store / "locks" / ticket).read_bytes()
        except FileNotFoundError:
            raise InputError(
                f"Node {node} does not see the first node's store. Put {store} on a shared disk."
            ) from None
        self._processes: dict[int, LocalProcess] = {}
        self._link = Link(self._call(None))

    def serve(self) -> int:
        leave_signals_to_parent()
        try:
            how = self._link.listen(self._hear)
        finally:
            for process in self._processes.values():
                process.kill()
        raise SgpoError(f"The first node is lost: {how}. The same command resumes the run.")

    def _hear(self, order: str | None = None, *arguments: Any) -> None:
        if order == "exit":
            sys.exit(arguments[0])
        if order == "launch":
            number, launch = arguments
            self._processes[number] = LocalProcess(launch, self._call(number), self._address)
        if order == "kill" and (process := self._processes.get(arguments[0])):
            process.kill()
            process.wait()
        for number, process in list(self._processes.items()):
            if (status := process.poll()) is not None:
                self._processes.pop(number).kill()
                self._link.send(number, status)

    def _call(self, number: int | None) -> Connection:
        address = socket.gethostbyname(os.environ["MASTER_ADDR"])
        try:
            line = socket.create_connection((address, self._port))
        except OSError as error:
            raise SgpoError(
                f"Node {self._node} cannot reach the first node at {address}:{self._port}: {error}"
            ) from None
        line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._address: str = line.getsockname()[0]
        connection = Connection(line.detach())
        answer_challenge(connection, self._key)
        deliver_challenge(connection, self._key)
        connection.send((self._node, number, socket.gethostname()))
        return connection
