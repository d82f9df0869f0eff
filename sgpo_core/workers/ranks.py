"""Starts one process per rank, sends them calls, and ends them all when any of them fails."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Generator, Sequence
from contextlib import suppress
from itertools import count
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from sgpo_core.errors import SgpoError
from sgpo_core.workers.failures import MEMORY_ADVICE
from sgpo_core.workers.hardware import host_device_name
from sgpo_core.workers.layout import Layout
from sgpo_core.workers.rank import CANCEL

Reply = tuple[int, str, Any]
"""The rank, "item" or "done", and the value."""


class Ranks:
    def __init__(self, layout: Layout, logs: Path) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="sgpo-ranks-")
        # A file, because torch's TCP rendezvous listens on every interface.
        self.rendezvous = (Path(self._folder.name) / "rendezvous").as_uri()
        logs.mkdir(parents=True, exist_ok=True)
        self._logs = [logs / f"rank-{rank}.log" for rank in range(layout.ranks)]
        self._processes: list[subprocess.Popen[bytes]] = []
        self._connections: list[Connection] = []
        self._numbers = count()
        self._mailboxes: dict[int, SimpleQueue[Reply | None]] = {}
        self._failure: BaseException | None = None
        for rank in range(layout.ranks):
            self._launch(rank, layout)
        self._reader = threading.Thread(target=self._read, name="ranks", daemon=True)
        self._reader.start()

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
        self._fail(SgpoError("The worker group is closed."))
        self._reader.join()
        for process in self._processes:
            process.wait()
        for connection in self._connections:
            connection.close()
        self._folder.cleanup()

    def _launch(self, rank: int, layout: Layout) -> None:
        ours, theirs = Pipe()
        with theirs, self._logs[rank].open("ab") as log:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "sgpo_core.workers.rank", str(theirs.fileno()), str(os.getpid())],
                env=_environment(rank, layout),
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._processes.append(process)
        self._connections.append(ours)

    def _send(self, number: int, method: str, arguments: Sequence[tuple[Any, ...]]) -> None:
        for connection, own in zip(self._connections, arguments, strict=True):
            # The reader finds a dead rank, and knows why it died.
            with suppress(OSError):
                connection.send((number, method, own))

    def _replies(self, number: int) -> Generator[Reply, None, None]:
        busy = len(self._connections)
        try:
            while busy:
                reply = None if self._failure else self._mailboxes[number].get()
                if reply is None:
                    assert self._failure is not None
                    raise self._failure
                busy -= reply[1] == "done"
                yield reply
        finally:
            del self._mailboxes[number]

    def _read(self) -> None:
        while self._failure is None:
            ready = wait(self._connections, timeout=0.5)
            for rank, connection in enumerate(self._connections):
                if connection in ready or self._processes[rank].poll() is not None:
                    self._receive(rank)

    def _receive(self, rank: int) -> None:
        try:
            if not self._connections[rank].poll():
                raise EOFError
            number, kind, value = self._connections[rank].recv()
        except (EOFError, OSError):
            self._fail(self._death(rank))
            return
        if kind == "failed":
            # A rank that died breaks the others' collectives, and is the cause.
            dead = [other for other, process in enumerate(self._processes) if process.poll() is not None]
            self._fail(self._death(dead[0]) if dead else value)
        elif mailbox := self._mailboxes.get(number):
            mailbox.put((rank, kind, value))

    def _death(self, rank: int) -> SgpoError:
        code = self._processes[rank].wait()
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
        if code == -signal.SIGKILL:
            how += f". If the host ran out of memory: {MEMORY_ADVICE.rstrip('.')}"
        tail = self._logs[rank].read_bytes()[-3000:].decode(errors="replace")
        return SgpoError(f"Rank {rank} {how}.\nThe end of {self._logs[rank]}:\n{tail}")

    def _fail(self, error: BaseException) -> None:
        self._failure = self._failure or error
        for process in self._processes:
            process.kill()
            # Its helpers get SIGTERM, which lets Python's resource tracker free shared memory before it exits.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGTERM)
        for mailbox in list(self._mailboxes.values()):
            mailbox.put(None)


def _environment(rank: int, layout: Layout) -> dict[str, str]:
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    defaults = {
        "OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // layout.ranks)),
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        "VLLM_HOST_IP": "127.0.0.1",
    }
    fixed = {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(layout.ranks),
        "CUDA_VISIBLE_DEVICES": ",".join(map(host_device_name, layout.gpus)),
        "DS_ACCELERATOR": layout.device,
        # The engine stays in the rank's process, where it can read the learner's tensors.
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
    }
    return defaults | dict(os.environ) | fixed
