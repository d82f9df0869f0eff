"""Where episodes run: all on one event loop, and each one's blocking calls on a thread of its own."""

import asyncio
import atexit
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from functools import cache
from queue import SimpleQueue
from typing import Any

from anyio.from_thread import BlockingPortal, start_blocking_portal

_Calls = SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]


class Overdue(Exception):
    pass


class _Loop(asyncio.SelectorEventLoop):
    def run_forever(self) -> None:
        # asyncio stops when any task of a user's calls `sys.exit`, which would leave every episode waiting.
        while True:
            with suppress(SystemExit):
                return super().run_forever()


@cache
def portal() -> BlockingPortal:
    """One for the whole process, since a user's async client is bound to the loop that first used it."""
    atexit.register((cleanup := ExitStack()).close)
    own = cleanup.enter_context(start_blocking_portal(backend_options={"loop_factory": _Loop}, name="sgpo-episodes"))
    cleanup.callback(own.call, own.stop, True)
    return own


class EpisodeThread:
    """One for all calls, since an environment may hold what only its maker's thread can use.

    It is a daemon, unlike an executor's, so that a tool that hangs cannot keep the run from ending.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._calls: _Calls | None = None

    async def call(self, function: Callable[[], Any], patient: bool = False) -> Any:
        """Raises Overdue, unless the function has a limit of its own."""
        if self._calls is None:
            self._calls = _Calls()
            threading.Thread(target=_serve, args=(self._calls,), name="sgpo-tool", daemon=True).start()
        self._calls.put((function, future := Future[Any]()))
        try:
            async with asyncio.timeout(None if patient else self._seconds) as limit:
                result = await asyncio.wrap_future(future)
                return await result if inspect.isawaitable(result) else result
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise RuntimeError("the call was cancelled") from None
        except TimeoutError:
            if not limit.expired():
                raise
            self.close()
            raise Overdue(f"it gave no result within {self._seconds:g} seconds") from None

    def close(self) -> None:
        if self._calls:
            self._calls.put(None)
        self._calls = None


def _serve(calls: _Calls) -> None:
    for function, future in iter(calls.get, None):
        try:
            if future.set_running_or_notify_cancel():
                future.set_result(function())
        except BaseException as error:
            # Either of these would stop the event loop, or never reach the episode.
            is_plain = isinstance(error, Exception) and not isinstance(error, StopIteration)
            future.set_exception(error if is_plain else RuntimeError(repr(error)))
