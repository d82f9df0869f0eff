"""One training step's batch, and what became of it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from sgpo_core.errors import SgpoError
from sgpo_core.rl.strategies.sources import BatchSource, Draw
from sgpo_core.training.groups import Group, Update


@dataclass
class Step:
    number: int
    sampled: list[Group] = field(default_factory=list)
    """Every group that was drawn, trained on or not."""
    batch: list[Group] = field(default_factory=list)
    grading_failures: int = 0
    reward_model_flops: int = 0
    update: Update = field(default_factory=lambda: Update({}))
    seconds: dict[str, float] = field(default_factory=lambda: {"sample": 0.0, "score": 0.0})
    elapsed: float = 0.0
    """Since the step before. Its batch may have been sampled earlier than that."""
    source_state: dict[str, Any] = field(default_factory=dict)
    """As of this batch, so that a resume draws again whatever was sampled ahead of it."""

    def add(self, draws: list[Draw], groups: list[Group]) -> None:
        """A top-up joins the group that an earlier round began."""
        earlier = {group.problem_id: place for place, group in enumerate(self.sampled)}
        for draw, group in zip(draws, groups, strict=True):
            if draw.first_index and (place := earlier.get(draw.problem_id)) is not None:
                self.sampled[place] = self.sampled[place].joined(group)
            else:
                self.sampled.append(group)

    @property
    def staleness(self) -> list[int]:
        """For each rollout, the updates that its policy lacked."""
        return [self.number - 1 - rollout.version for group in self.sampled for rollout in group.rollouts]

    def require_fresh(self, max_staleness: int) -> None:
        if stale := [lag for lag in self.staleness if not 0 <= lag <= max_staleness]:
            version = self.number - 1 - stale[0]
            raise SgpoError(f"The weight sync failed: step {self.number} was sampled by version {version}.")


Collect = Callable[[list[Draw], Step], list[Group]]
"""Samples and scores the draws, and adds the time for each to the step."""


def sampled_steps(source: BatchSource, collect: Collect, numbers: Iterable[int]) -> Iterator[Step]:
    """Steps with their batches, until the source or the numbers run out."""
    for number in numbers:
        step, batch = Step(number), None
        while batch is None:
            if not (draws := source.next()):
                return
            groups = collect(draws, step)
            step.add(draws, groups)
            batch = source.observe(groups)
        step.batch, step.source_state = batch, source.state
        yield step


class StepClock:
    """Splits the time since the last step into each side's work and idleness."""

    def __init__(self, sampling_seconds: Callable[[], float]) -> None:
        self._sampling_seconds = sampling_seconds
        self._restart()

    @contextmanager
    def timing(self, part: str) -> Iterator[None]:
        started = perf_counter()
        yield
        self._parts[part] += perf_counter() - started

    @contextmanager
    def closing(self, step: Step) -> Iterator[None]:
        """Writes the times into the step. What happens inside belongs to no step."""
        step.elapsed = perf_counter() - self._started
        free = step.elapsed - self._parts["sync"]
        step.seconds |= self._parts | {
            "learner_idle": free - self._parts["update"],
            "sampler_idle": max(0.0, free - (self._sampling_seconds() - self._sampled)),
        }
        yield
        self._restart()

    def _restart(self) -> None:
        self._started, self._sampled = perf_counter(), self._sampling_seconds()
        self._parts = {"update": 0.0, "sync": 0.0}
