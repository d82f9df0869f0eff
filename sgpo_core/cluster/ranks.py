"""Starts one process per rank, sends them calls, and ends them all when any of them fails."""

import signal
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

from sgpo_core.cluster.alarm import Alarm
from sgpo_core.cluster.failures import MEMORY_ADVICE
from sgpo_core.cluster.layout import Layout
from sgpo_core.cluster.nodes import OTHER_NODES
from sgpo_core.cluster.processes import Launch, LocalProcess, Process
from sgpo_core.cluster.rank import CANCEL
from sgpo_core.errors import SgpoError

Reply = tuple[int, str, Any]
"""The rank, "item" or "done", and the value."""


class Ranks:
    def __init__(self, layout: Layout, logs: Path, alarm: Alarm) -> None:
        logs.mkdir(parents=True, exist_ok=True)
        self._folder = tempfile.TemporaryDirectory(prefix="sgpo-ranks-", dir=logs if layout.nodes > 1 else None)
        # A file, because torch's TCP rendezvous listens on every interface.
        self.rendezvous = (Path(self._folder.name) / "rendezvous").absolute().as_uri()
        self._names = layout.part or range(layout.ranks)
        self._logs = [logs.absolute() / f"rank-{rank}.log" for rank in self._names]
        self._alarm, self._nodes = alarm, OTHER_NODES.get()
        self._processes: list[Process] = []
        self._connections: list[Connection] = []
        self._numbers, self._sending = count(), threading.Lock()
        self._mailboxes: dict[int, SimpleQueue[Reply | None]] = {}
        try:
            self._nodes.report_to(alarm)
            for rank in range(len(self._logs)):
                self._launch(rank, layout)
        finally:
            alarm.listen(self._stop)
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
        self._alarm.ring(SgpoError("The worker group is closed."))
        self._reader.join()
        for process in self._processes:
            process.wait()
        for connection in self._connections:
            connection.close()
        self._folder.cleanup()

    def _launch(self, rank: int, layout: Layout) -> None:
        placements = layout.placements
        node = placements[rank].node
        beside = [other for other, placement in enumerate(placements) if placement.node == node]
        gpus = [placement.gpu for placement in placements if placement.node == node and placement.gpu is not None]
        neighbours = layout.ranks // layout.nodes
        launch = Launch(rank, len(placements), beside.index(rank), gpus, layout.device, neighbours, self._logs[rank])
        process: Process
        if node:
            process, ours = self._nodes.launch(node, launch)
        else:
            ours, theirs = Pipe()
            process = LocalProcess(launch, theirs, self._nodes.address)
        self._processes.append(process)
        self._connections.append(ours)

    def _send(self, number: int, method: str, arguments: Sequence[tuple[Any, ...]]) -> None:
        for connection, own in zip(self._connections, arguments, strict=True):
            # The reader finds a dead rank, and knows why it died.
            with self._sending, suppress(OSError):
                connection.send((number, method, own))

    def _replies(self, number: int) -> Generator[Reply, None, None]:
        busy = len(self._connections)
        try:
            while busy:
                self._alarm.check()
                if reply := self._mailboxes[number].get():
                    busy -= reply[1] == "done"
                    yield reply
        finally:
            del self._mailboxes[number]

    def _read(self) -> None:
        while self._alarm.failure is None:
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
            self._alarm.ring(self._death(rank))
            return
        if kind == "failed":
            # A rank that died breaks the others' collectives, and is the cause.
            dead = [other for other, process in enumerate(self._processes) if process.poll() is not None]
            self._alarm.ring(self._death(dead[0]) if dead else value)
        elif mailbox := self._mailboxes.get(number):
            mailbox.put((rank, kind, value))

    def _death(self, rank: int) -> SgpoError:
        code = self._processes[rank].wait()
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
        if code == -signal.SIGKILL:
            how += f". If the host ran out of memory: {MEMORY_ADVICE.rstrip('.')}"
        log = self._logs[rank]
        tail = log.read_bytes()[-3000:].decode(errors="replace") if log.exists() else ""
        return SgpoError(f"Rank {self._names[rank]} {how}.\nThe end of {log}:\n{tail}")

    def _stop(self) -> None:
        for process in self._processes:
            process.kill()
        for mailbox in list(self._mailboxes.values()):
            mailbox.put(None)
