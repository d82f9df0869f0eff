"""When batches are sampled and when the sampler gets new weights, and where a step's time went."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from time import perf_counter

from sgpo_core.errors import SgpoError
from sgpo_core.rl.step import Step, Steps


@dataclass(frozen=True)
class Schedule:
    max_staleness: int = 0
    continuous: bool = False
    """Whether the sampler gets each update at once, and its unfinished answers go on under the new weights."""
    overlap: bool = False
    """Whether the sampler can work during an update."""
    needs_sampler: Callable[[int], bool] = lambda step: False
    """Whether the caller will sample from the weights that this step leaves."""
    waiting: Callable[[], AbstractContextManager[object]] = nullcontext
    """Surrounds the waits that may be broken off, because the last step that was yielded is resumable."""
    progress: Callable[[], float] = lambda: 0.0
    """The share of the run that the steps so far have used up."""
    should_stop: Callable[[], bool] = lambda: False
    """Once it is true, the steps that may have begun to sample are the last."""
    sync_last_only: bool = False
    """For batches that are given rather than sampled."""

    @property
    def in_blocks(self) -> bool:
        """Whether the two sides take turns, each for `max_staleness` + 1 steps."""
        return not (self.continuous or self.overlap)

    @property
    def reserve(self) -> int:
        """The sampler gets new weights and more to draw when the learner has this few steps left."""
        return 0 if self.in_blocks else self.max_staleness if self.continuous else (self.max_staleness + 1) // 2


class Scheduler:
    def __init__(self, steps: Steps, sync: Callable[[int], None], schedule: Schedule) -> None:
        self._steps, self._send_weights, self._schedule = steps, sync, schedule
        self._thread = ThreadPoolExecutor(1, "sampling") if schedule.overlap else None
        self._ahead: deque[Future[Step | None]] = deque()
        self._count = 0
        self._unsynced: int | None = None
        self._usage, self._lent = steps.usage, False
        """As of the step before, and whether the caller has used the sampler since."""
        self._started = self._taken = self._syncing = 0.0

    def take(self) -> Step | None:
        """The next step with its batch, or None when there are no more. A step's time starts here."""
        schedule, self._started, self._syncing = self._schedule, perf_counter(), 0.0
        if self._lent:
            self._usage = self._steps.usage
        if schedule.should_stop():
            self._steps.allow_no_more()
        if len(self._ahead) <= schedule.reserve:
            with schedule.waiting():
                self._await_sampler()
            self._sync()
            self._steps.allow(self._count + schedule.max_staleness + 1, schedule.continuous)
            with schedule.waiting():
                self._fill(1 if schedule.continuous and not schedule.overlap else schedule.max_staleness + 1)
        with nullcontext() if schedule.in_blocks else schedule.waiting():
            step = self._ahead.popleft().result()
        if step is None:
            self._sync(last=True)
        elif stale := [lag for lag in step.staleness if not 0 <= lag <= schedule.max_staleness]:
            version = step.number - 1 - stale[0]
            raise SgpoError(f"The weight sync failed: step {step.number} was sampled by version {version}.")
        self._count, self._taken = self._count + 1, perf_counter()
        return step

    def announce(self, step: Step) -> None:
        """The learner has new weights. The sampler gets them now, unless it is ahead."""
        schedule, updating, self._unsynced = self._schedule, perf_counter() - self._taken, step.number
        self._lent = schedule.needs_sampler(step.number)
        if schedule.continuous or self._lent or not self._ahead:
            self._sync()
        before, self._usage = self._usage, self._steps.usage
        step.resumable = not (schedule.in_blocks and self._ahead)
        step.decode_passes = None if self._usage.passes is None else self._usage.passes - (before.passes or 0)
        step.elapsed = perf_counter() - self._started
        free, sampling = step.elapsed - self._syncing, self._usage.seconds - before.seconds
        step.seconds |= {
            "sample": sampling,
            "update": updating,
            "sync": self._syncing,
            "learner_idle": free - updating,
            "sampler_idle": max(0.0, free - sampling),
        }

    def close(self) -> None:
        self._steps.stop()
        if self._thread:
            self._thread.submit(self._steps.generator.close)
            self._thread.shutdown(wait=False)
        else:
            self._steps.generator.close()

    def _sync(self, last: bool = False) -> None:
        if self._unsynced is not None and (last or not self._schedule.sync_last_only):
            self._await_sampler()
            started = perf_counter()
            self._send_weights(self._unsynced)
            self._syncing, self._unsynced = self._syncing + perf_counter() - started, None

    def _await_sampler(self) -> None:
        """Until it can take new weights."""
        for step in () if self._schedule.continuous else self._ahead:
            step.result()

    def _fill(self, length: int) -> None:
        while len(self._ahead) < length:
            if self._thread:
                self._ahead.append(self._thread.submit(self._sample))
            else:
                self._ahead.append(Future())
                self._ahead[-1].set_result(self._sample())

    def _sample(self) -> Step | None:
        return next(self._steps.generator, None)
