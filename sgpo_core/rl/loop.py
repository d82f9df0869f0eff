"""The one training loop: sample, score, update, sync."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass
from typing import Protocol

from sgpo_core.rl.lookahead import Lookahead
from sgpo_core.rl.step import Collect, Step, StepClock, sampled_steps
from sgpo_core.rl.strategies.sources import BatchSource
from sgpo_core.training.groups import Group, Update


class Trainer(Protocol):
    """A learner with the sampler that it feeds."""

    def update(self, groups: Sequence[Group], step: int) -> Update: ...

    def sync(self, version: int) -> None: ...


@dataclass(frozen=True)
class Schedule:
    max_staleness: int = 0
    overlap: bool = False
    """Whether the sampler can work during an update. It changes the time taken, and no result."""
    needs_sampler: Callable[[int], bool] = lambda step: False
    """Whether the caller will sample from the weights that this step leaves."""
    waiting: Callable[[], AbstractContextManager[object]] = nullcontext
    """Surrounds the waits that may be broken off, because every update made so far has been yielded."""


def train(
    source: BatchSource, collect: Collect, trainer: Trainer, numbers: Iterable[int], schedule: Schedule | None = None
) -> Iterator[Step]:
    """Yields after each update, when the learner may be saved. At the end the sampler has the last weights."""
    schedule, unsynced = schedule or Schedule(), None
    ahead = Lookahead(sampled_steps(source, collect, numbers), schedule.overlap)
    clock = StepClock(ahead.busy_seconds)

    def sync() -> None:
        nonlocal unsynced
        if unsynced is not None:
            ahead.wait()
            with clock.timing("sync"):
                trainer.sync(unsynced)
        unsynced = None

    with closing(ahead):
        while True:
            # With one batch in hand, the sampler gets new weights and as many more to draw as the bound allows.
            if len(ahead) <= 1:
                with schedule.waiting():
                    ahead.wait()
                sync()
                with schedule.waiting():
                    ahead.fill(schedule.max_staleness + 1)
            with schedule.waiting():
                step = ahead.take()
            if step is None:
                return sync()
            step.require_fresh(schedule.max_staleness)
            with clock.timing("update"):
                step.update, unsynced = trainer.update(step.batch, step.number), step.number
            if not ahead or schedule.needs_sampler(step.number):
                sync()
            with clock.closing(step):
                yield step
