"""A queue of batches that are sampled ahead of the learner."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from time import perf_counter
from typing import Generic, TypeVar

Batch = TypeVar("Batch")


class Lookahead(Generic[Batch]):
    """With `overlap` a thread samples while the caller goes on. Without, the caller samples as it fills the queue."""

    def __init__(self, batches: Iterator[Batch], overlap: bool) -> None:
        self._batches = batches
        self._thread = ThreadPoolExecutor(1, "sampling") if overlap else None
        self._queue: deque[Future[Batch | None]] = deque()
        self._busy: tuple[float, float | None] = (0.0, None)

    def __len__(self) -> int:
        return len(self._queue)

    def fill(self, length: int) -> None:
        while len(self._queue) < length:
            if self._thread:
                self._queue.append(self._thread.submit(self._next))
            else:
                self._queue.append(Future())
                self._queue[-1].set_result(self._next())

    def take(self) -> Batch | None:
        """None when there are no more."""
        return self._queue.popleft().result()

    def wait(self) -> None:
        """Until the sampler has nothing left to do."""
        for batch in self._queue:
            batch.result()

    def busy_seconds(self) -> float:
        """Spent sampling so far."""
        seconds, since = self._busy
        return seconds if since is None else seconds + perf_counter() - since

    def close(self) -> None:
        if self._thread:
            self._thread.shutdown(wait=False, cancel_futures=True)

    def _next(self) -> Batch | None:
        self._busy = self.busy_seconds(), perf_counter()
        try:
            return next(self._batches, None)
        finally:
            self._busy = self.busy_seconds(), None
