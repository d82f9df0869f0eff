"""The one training loop."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Protocol

from sgpo_core.rl.schedule import Schedule, Scheduler
from sgpo_core.rl.step import Step, Steps
from sgpo_core.training.groups import Group, Update


class Trainer(Protocol):
    """A learner with the sampler that it feeds."""

    def update(self, groups: Sequence[Group], step: int, progress: float) -> Update: ...

    def sync(self, version: int) -> None: ...


def train(steps: Steps, trainer: Trainer, schedule: Schedule | None = None) -> Iterator[Step]:
    """Yields after each update, when the learner may be saved. At the end the sampler has the last weights."""
    schedule = schedule or Schedule()
    with closing(Scheduler(steps, trainer.sync, schedule)) as scheduler:
        while step := scheduler.take():
            step.update = trainer.update(step.batch, step.number, schedule.progress())
            scheduler.announce(step)
            yield step
