"""The one training loop: sample, score, update, sync."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, Protocol

from sgpo_core.training.groups import Group, Update
from sgpo_core.training.sources import BatchSource, Draw


class Trainer(Protocol):
    """A learner with the sampler that it feeds."""

    def update(self, groups: Sequence[Group], step: int) -> Update: ...

    def sync(self, version: int) -> None: ...


@dataclass
class Step:
    number: int
    sampled: list[Group] = field(default_factory=list)
    """Every group that was drawn, trained on or not."""
    grading_failures: int = 0
    update: Update = field(default_factory=lambda: Update({}))
    seconds: dict[str, float] = field(default_factory=lambda: {"sample": 0.0, "score": 0.0})
    source_state: dict[str, Any] = field(default_factory=dict)


Collect = Callable[[list[Draw], Step], list[Group]]
"""Samples and scores the draws, and adds the time for each to the step."""


def train(source: BatchSource, collect: Collect, trainer: Trainer, steps: Iterable[int]) -> Iterator[Step]:
    """Yields after each step, when the learner and the sampler agree and may be saved or evaluated."""
    for number in steps:
        step = Step(number)
        batch = None
        while batch is None:
            if not (draws := source.next()):
                return
            groups = collect(draws, step)
            step.sampled += groups
            batch = source.observe(groups)
        step.source_state = source.state

        started = perf_counter()
        step.update = trainer.update(batch, number)
        updated = perf_counter()
        trainer.sync(number)
        step.seconds |= {"update": updated - started, "sync": perf_counter() - updated}
        yield step
