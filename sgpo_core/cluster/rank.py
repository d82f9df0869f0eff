"""A rank's process: runs the calls that come down its connection on its own engines."""

import faulthandler
import os
import sys
import threading
import traceback
from collections.abc import Callable, Generator
from concurrent.futures import Future
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from sgpo_core.cluster.failures import explaining_memory
from sgpo_core.cluster.layout import Base, Layout
from sgpo_core.collector import postpone_full_collections
from sgpo_core.errors import InputError, SgpoError
from sgpo_core.lifetime import die_with_parent, leave_signals_to_parent

CANCEL = "cancel"


class _Rank:
    """Calls are (number, method, arguments). Replies are (number, "item" | "done" | "failed", value)."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._sending = threading.Lock()
        self._engines: Any = None
        self._can_cancel = True

    def serve(self) -> None:
        while True:
            number, method, arguments = self._connection.recv()
            if method != CANCEL:
                self._run(number, self._start if method == "start" else getattr(self._engines, method), *arguments)

    def _start(self, layout: Layout, base: Base, rendezvous: str) -> None:
        import torch

        from sgpo_core.cluster.engines import Engines

        rank, ranks, local = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
        device = f"cuda:{local}" if layout.device == "cuda" else "cpu"
        if layout.device == "cuda":
            torch.cuda.set_device(local)
        backend = "nccl" if layout.device == "cuda" else "gloo"
        torch.distributed.init_process_group(backend, init_method=rendezvous, rank=rank, world_size=ranks)
        # The ranks of one replica step together, so none of them may leave a call early.
        self._can_cancel = layout.tensor_parallel == 1
        self._engines = Engines(layout, base, device)

    def _run(self, number: int, method: Callable[..., Any], *arguments: Any) -> None:
        try:
            with explaining_memory():
                result = method(*arguments)
                if isinstance(result, Future):
                    result.add_done_callback(lambda future: self._run(number, future.result))
                elif isinstance(result, Generator):
                    self._stream(number, result)
                else:
                    self._send(number, "done", result)
        except Exception as error:
            self._fail(number, error)

    def _stream(self, number: int, items: Generator[Any, None, None]) -> None:
        with closing(items):
            for item in items:
                self._send(number, "item", item)
                if self._can_cancel and self._connection.poll():
                    break
        self._send(number, "done", None)

    def _fail(self, number: int, error: BaseException) -> NoReturn:
        """The other ranks may be waiting for this one in a collective, so there is no going on."""
        if isinstance(error, OSError) and error.errno:
            error = OSError(error.errno, error.strerror, error.filename)
        elif isinstance(error, SgpoError):
            error = (InputError if isinstance(error, InputError) else SgpoError)(str(error))
        else:
            error = SgpoError(f"Rank {os.environ['RANK']} failed:\n{''.join(traceback.format_exception(error))}")
        self._send(number, "failed", error)
        # Staying alive keeps this error ahead of the broken connections that an exit would cause on other ranks.
        threading.Event().wait(30)
        os._exit(1)

    def _send(self, *reply: Any) -> None:
        with self._sending:
            self._connection.send(reply)


if __name__ == "__main__":
    descriptor, parent = map(int, sys.argv[1:])
    die_with_parent(parent)
    leave_signals_to_parent()
    faulthandler.enable()
    postpone_full_collections()
    os.set_inheritable(descriptor, False)
    with suppress(EOFError):
        _Rank(Connection(descriptor)).serve()
    os._exit(0)
