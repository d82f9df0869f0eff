"""Rolls out the problems that a strategy asks for, until it has each step's batch."""

from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import closing
from dataclasses import dataclass, field
from itertools import count, takewhile
from math import inf
from queue import SimpleQueue
from time import perf_counter
from typing import Any

from sgpo_core.rl.backlog import Backlog, Drawn
from sgpo_core.rl.earlier_answers import EarlierAnswers
from sgpo_core.rl.environment import Environment, Job
from sgpo_core.rl.roll_out import Events, roll_out
from sgpo_core.rl.step import Step, Steps
from sgpo_core.rl.strategies.sources import FixedPlan
from sgpo_core.rl.teaching import Teaching, lessons_beside
from sgpo_core.rl.trajectory import Problem, Trajectory, group_of
from sgpo_core.rollout.sample_queue import SampleQueue, Usage
from sgpo_core.rollout.sampler import Decoding, sample_seeds
from sgpo_core.training.groups import Group


@dataclass(frozen=True)
class Collector:
    """All that it takes to turn a draw into a scored group."""

    problem: Callable[[str], Problem]
    environment: Environment
    queue: SampleQueue
    decoding: Decoding
    seed: int
    shape: Callable[[list[list[Trajectory]], Step], list[list[Trajectory]]] = lambda groups, step: groups
    """Gives whole groups the rewards that go beyond the verifier's."""
    earlier: EarlierAnswers = field(default_factory=EarlierAnswers)
    teaching: Teaching | None = None

    def group(self, trajectories: list[Trajectory]) -> Group:
        return self.teaching.marked(group_of(trajectories)) if self.teaching else group_of(trajectories)


class SampledSteps(Steps):
    """They end when the source or the numbers run out.

    Unless sampling is continuous, all that is allowed starts at once and ends before anything else starts. No batch
    then depends on timing.
    """

    def __init__(
        self, source: FixedPlan, collector: Collector, numbers: range, pending: Sequence[Sequence[Any]] = ()
    ) -> None:
        super().__init__(self._steps())
        self._source, self._collector, self._numbers = source, collector, numbers
        self._backlog = Backlog(source, pending)
        self._next_round, self._last = numbers.start, numbers.start - 1
        """The first step that has no round yet, and the last that may be sampled."""
        self._continuous = self._stopped = False
        self._starting: list[Drawn] = []
        self._running: dict[Job, Drawn] = {}
        self._events: Events = SimpleQueue()

    @property
    def usage(self) -> Usage:
        return self._collector.queue.usage

    def allow(self, steps: int, continuous: bool) -> None:
        self._last, self._continuous = min(self._numbers.start + steps, self._numbers.stop) - 1, continuous
        self._events.put(None)

    def allow_no_more(self) -> None:
        self._numbers = range(self._numbers.start, self._last + 1)

    def stop(self) -> None:
        self._stopped = True
        self._events.put(None)

    def _steps(self) -> Generator[Step, None, None]:
        with closing(self._finished_groups()) as progress:
            for number in takewhile(lambda number: number in self._numbers, count(self._numbers.start)):
                started, sampled_before = perf_counter(), self.usage.seconds
                step, batch, observed = Step(number), None, list[Group]()
                while batch is None:
                    drawn = self._round(number, progress)
                    if not (drawn or step.sampled):
                        self.last_state = self._backlog.state
                        return
                    groups = [sorted(each.trajectories, key=lambda own: own.index) for each in drawn]
                    groups = self._collector.shape(groups, step) if groups else []
                    step.sampled += groups
                    observed += (latest := [*map(self._collector.group, groups)])
                    batch = self._source.observe(latest)
                    assert drawn or batch is not None, "a source must end its step when the problems have run out"
                self._collector.queue.confirm()
                for trajectory in step.trajectories:
                    self._collector.earlier.add(trajectory.problem.id, trajectory.tokens)
                if teaching := self._collector.teaching:
                    batch, step.teacher_work = teaching.scored(batch + lessons_beside(batch, observed))
                if self._source.cooling < 1:
                    # Importance weights against the cooled log-probs would undo the cooling.
                    batch = [group.without_logprobs() for group in batch]
                step.batch, step.source_state = batch, self._backlog.state
                step.seconds["score"] = max(0.0, perf_counter() - started - (self.usage.seconds - sampled_before))
                yield step

    def _round(self, number: int, progress: Iterator[None]) -> list[Drawn]:
        self._next_round = number
        if not self._backlog:
            self._starting += self._start(1) if self._continuous else self._backlog.start(number, self._last, inf)
        if not self._backlog:
            return []
        while (self._starting or self._running) and not self._continuous:
            next(progress)
        while (taken := self._backlog.take(number)) is None:
            next(progress)
        self._next_round = number + 1
        return taken

    def _finished_groups(self) -> Generator[None, None, None]:
        """Samples and grades, and yields whenever a group has finished."""
        own = self._collector
        while True:
            with closing(roll_out(self._feed, own.environment, own.queue, own.decoding, self._events)) as scored:
                for job, trajectory in scored:
                    self._running[job].trajectories.append(trajectory)
                    if self._running[job].finished:
                        del self._running[job]
                        yield

    def _start(self, room: int) -> list[Drawn]:
        problem = self._collector.problem
        return self._backlog.start(self._next_round, self._last, room, lambda name: problem(name).expected_tokens)

    def _feed(self, room: int) -> list[Job]:
        if self._stopped:
            raise CancelledError
        starting, self._starting, own = self._starting, [], self._collector
        if self._continuous:
            starting += self._start(room)
        jobs = {}
        for each in starting:
            problem_id = each.draw.problem_id
            seeds = sample_seeds(own.seed, "train", each.step, problem_id, each.draw.indices)
            jobs[Job(own.problem(problem_id), seeds, own.earlier.of(problem_id))] = each
        self._running |= jobs
        return list(jobs)
