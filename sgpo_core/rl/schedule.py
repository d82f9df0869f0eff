"""When batches are sampled and when the sampler gets new weights, and where a step's time went."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from time import perf_counter

from sgpo_core.errors import SgpoError
from sgpo_core.rl.step import Step


@dataclass(frozen=True)
class Schedule:
    max_staleness: int = 0
    overlap: bool = False
    """Whether the sampler can work during an update. It changes the time taken, and no result."""
    needs_sampler: Callable[[int], bool] = lambda step: False
    """Whether the caller will sample from the weights that this step leaves."""
    waiting: Callable[[], AbstractContextManager[object]] = nullcontext
    """Surrounds the waits that may be broken off, because every update made so far has been yielded."""
    sync_last_only: bool = False
    """For batches that are given rather than sampled."""


class Scheduler:
    def __init__(self, steps: Iterator[Step], sync: Callable[[int], None], schedule: Schedule) -> None:
        self._steps, self._send_weights, self._schedule = steps, sync, schedule
        self._thread = ThreadPoolExecutor(1, "sampling") if schedule.overlap else None
        self._ahead: deque[Future[Step | None]] = deque()
        self._unsynced: int | None = None
        self._sampling: tuple[float, float | None] = (0.0, None)
        """The seconds of the batches that are done, and when the next one began."""
        self._started = self._taken = self._sampled_before = self._syncing = 0.0

    def take(self) -> Step | None:
        """The next step with its batch, or None when there are no more. A step's time starts here."""
        schedule = self._schedule
        self._started, self._sampled_before, self._syncing = perf_counter(), self._sampling_seconds(), 0.0
        # With one batch in hand, the sampler gets new weights and as many more to draw as the bound allows.
        if len(self._ahead) <= 1:
            with schedule.waiting():
                self._wait()
            self._sync()
            with schedule.waiting():
                self._fill(schedule.max_staleness + 1)
        with schedule.waiting():
            step = self._ahead.popleft().result()
        if step is None:
            self._sync(last=True)
        elif stale := [lag for lag in step.staleness if not 0 <= lag <= schedule.max_staleness]:
            version = step.number - 1 - stale[0]
            raise SgpoError(f"The weight sync failed: step {step.number} was sampled by version {version}.")
        self._taken = perf_counter()
        return step

    def announce(self, step: Step) -> None:
        """The learner has new weights. The sampler gets them now, unless it is ahead."""
        updating, self._unsynced = perf_counter() - self._taken, step.number
        if not self._ahead or self._schedule.needs_sampler(step.number):
            self._sync()
        step.elapsed = perf_counter() - self._started
        free = step.elapsed - self._syncing
        step.seconds |= {
            "update": updating,
            "sync": self._syncing,
            "learner_idle": free - updating,
            "sampler_idle": max(0.0, free - (self._sampling_seconds() - self._sampled_before)),
        }

    def close(self) -> None:
        if self._thread:
            self._thread.shutdown(wait=False, cancel_futures=True)

    def _sync(self, last: bool = False) -> None:
        if self._unsynced is not None and (last or not self._schedule.sync_last_only):
            self._wait()
            started = perf_counter()
            self._send_weights(self._unsynced)
            self._syncing, self._unsynced = self._syncing + perf_counter() - started, None

    def _wait(self) -> None:
        """Until the sampler has nothing left to do."""
        for step in self._ahead:
            step.result()

    def _fill(self, length: int) -> None:
        while len(self._ahead) < length:
            if self._thread:
                self._ahead.append(self._thread.submit(self._sample))
            else:
                self._ahead.append(Future())
                self._ahead[-1].set_result(self._sample())

    def _sample(self) -> Step | None:
        self._sampling = self._sampling_seconds(), perf_counter()
        try:
            return next(self._steps, None)
        finally:
            self._sampling = self._sampling_seconds(), None

    def _sampling_seconds(self) -> float:
        seconds, since = self._sampling
        return seconds if since is None else seconds + perf_counter() - since
