"""A command under torchrun, with one process a node. The first node runs it, and the others host ranks for it."""

import json
import os
import secrets
import socket
from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

from sgpo_core.cluster.link import Link, authenticate
from sgpo_core.cluster.nodes import JOIN_SECONDS, OTHER_NODES, Nodes
from sgpo_core.cluster.processes import RankProcess, start_rank
from sgpo_core.errors import InputError, SgpoError
from sgpo_core.lifetime import die_with_parent, leave_signals_to_parent
from sgpo_core.store.store import Store


def run_job(store: Path, command: Callable[[], int]) -> int:
    """Returns the command's exit status, on every node."""
    if os.environ["LOCAL_WORLD_SIZE"] != "1":
        raise InputError("sgpo starts the ranks of each node itself. Give torchrun --nproc-per-node 1.")
    die_with_parent(os.getppid())
    node, count = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if count == 1:
        return command()
    from torch.distributed.rendezvous import rendezvous

    key_values = next(rendezvous("env://", timeout=timedelta(seconds=JOIN_SECONDS)))[0]
    entry = f"sgpo-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    if node:
        return _host(node, store, **json.loads(key_values.get(entry)))
    # Anyone can read torchrun's key-value store, so the key goes through sgpo's, readable by this user alone.
    key, ticket, status = secrets.token_bytes(32), f"job-{secrets.token_hex(8)}.key", 1
    with Store(store).explaining_disk_errors():
        Store(store).create()
        (path := store / "locks" / ticket).touch(0o600)
        path.write_bytes(key)
    nodes = Nodes(count)
    with socket.create_server((_listening_address(), 0)) as server:
        try:
            try:
                nodes.listen(server, key)
                key_values.set(entry, json.dumps({"port": server.getsockname()[1], "ticket": ticket}))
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


def _host(node: int, store: Path, port: int, ticket: str) -> int:
    """Starts and kills ranks on the first node's orders."""
    address = socket.gethostbyname(os.environ["MASTER_ADDR"]), port
    try:
        key = (store / "locks" / ticket).read_bytes()
    except FileNotFoundError:
        raise InputError(f"Node {node} does not see the first node's store. Put {store} on a shared disk.") from None

    def call(rank: int | None) -> tuple[Connection, str]:
        try:
            connection, own_address = authenticate(socket.create_connection(address), key, calling=True)
        except OSError as error:
            raise SgpoError(f"Node {node} cannot reach the first node at {address[0]}:{port}: {error}") from None
        connection.send((node, rank, socket.gethostname()))
        return connection, own_address

    link = Link(call(None)[0])
    processes: dict[int, RankProcess] = {}
    leave_signals_to_parent()
    with ExitStack() as at_exit:
        for order, number, *arguments in link.messages():
            if order == "exit":
                return int(number)
            if order == "kill":
                processes[number].kill()
            else:
                layout, log = arguments
                processes[number] = ended, kill = start_rank(layout, number, log, *call(number))
                ended.add_done_callback(partial(lambda rank, end: link.send(rank, end.result()), number))
                at_exit.callback(ended.result)
                at_exit.callback(kill)
    raise SgpoError(f"The first node is lost: {link.lost.result()}. The same command resumes the run.")
