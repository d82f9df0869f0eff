"""A command under torchrun, with one process a node. The nodes form a private Ray, and the first runs the command."""

import os
import secrets
import socket
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from datetime import timedelta
from pathlib import Path
from threading import Thread
from typing import Any

from sgpo_core.engines.ray.network import Watch, address_towards
from sgpo_core.engines.ray.node import ray_node
from sgpo_core.engines.ray.session import connected, with_token
from sgpo_core.errors import InputError, SgpoError
from sgpo_core.lifetime import die_with_parent, leave_signals_to_parent
from sgpo_core.store.store import Store

NODES = ContextVar("nodes", default=1)
"""How many torchrun has started."""

_JOIN_SECONDS = 300
_LEAVE_SECONDS = 5


def run_job(store: Path, command: Callable[[], int]) -> int:
    """Returns the command's exit status, on every node."""
    if os.environ["LOCAL_WORLD_SIZE"] != "1":
        raise InputError("sgpo starts the ranks of each node itself. Give torchrun --nproc-per-node 1.")
    die_with_parent(os.getppid())
    node, count = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if count == 1:
        return command()
    from torch._C._distributed_c10d import PrefixStore
    from torch.distributed.rendezvous import rendezvous

    shared = next(rendezvous("env://", timeout=timedelta(seconds=_JOIN_SECONDS)))[0]
    key_values = PrefixStore(f"sgpo-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", shared)
    return _follow(node, Store(store), key_values) if node else _lead(count, Store(store), key_values, command)


def _lead(count: int, store: Store, key_values: Any, command: Callable[[], int]) -> int:
    # Anyone can read torchrun's key-value store, so the token goes through sgpo's, readable by this user alone.
    token, ticket, status = secrets.token_hex(32), f"job-{secrets.token_hex(8)}.key", 1
    with store.explaining_disk_errors():
        store.create()
        (path := store.root / "locks" / ticket).touch(0o600)
        path.write_text(token)
    with ExitStack() as stack:
        try:
            # Many hosts resolve their own name to loopback, so another node says what it resolves it to.
            address = _await(key_values, "first", 1)
            cluster = stack.enter_context(ray_node(token, address))
            stack.callback(lambda: _dismiss(key_values, count, status))
            key_values.set("cluster", f"{cluster} {ticket}")
            for node in range(1, count):
                _await(key_values, f"joined-{node}", node)
        finally:
            path.unlink()
        stack.enter_context(with_token(token))
        stack.enter_context(connected(cluster, address))
        NODES.set(count)
        return (status := command())


def _follow(node: int, store: Store, key_values: Any) -> int:
    first = socket.gethostbyname(os.environ["MASTER_ADDR"])
    key_values.set("first", first)
    cluster, ticket = _await(key_values, "cluster", 0).split()
    try:
        token = (store.root / "locks" / ticket).read_text()
    except FileNotFoundError:
        raise InputError(
            f"Node {node} does not see the first node's store. Put {store.root} on a shared disk."
        ) from None
    with ray_node(token, address_towards(first), cluster, node):
        leave_signals_to_parent()
        key_values.set(f"joined-{node}", "")
        status: Future[int] = Future()
        # A call to the key-value store may hang on a silent wire.
        Thread(target=_read_status, args=(key_values, node, status), daemon=True).start()
        watch = Watch(cluster)
        while not wait([status], 1).done:
            if (how := watch.loss()) and not status.done():
                raise SgpoError(f"The first node is lost: {how}. The same command resumes the run.")
        return status.result()


def _await(key_values: Any, key: str, node: int) -> str:
    deadline = time.monotonic() + _JOIN_SECONDS
    while not key_values.check([key]):
        if time.monotonic() > deadline:
            raise SgpoError(f"Node {node} did not join within {_JOIN_SECONDS} s. Its own output says why.")
        time.sleep(0.1)
    return str(key_values.get(key).decode())


def _read_status(key_values: Any, node: int, status: Future[int]) -> None:
    # The first node's watch reports a broken connection.
    with suppress(RuntimeError):
        while not key_values.check(["status"]):
            time.sleep(0.5)
        status.set_result(int(key_values.get("status")))
        key_values.set(f"left-{node}", "")


def _dismiss(key_values: Any, count: int, status: int) -> None:
    """Before Ray's head ends, which the others would take for a loss."""
    with suppress(RuntimeError):
        key_values.set("status", str(status))
        key_values.wait([f"left-{node}" for node in range(1, count)], timedelta(seconds=_LEAVE_SECONDS))
