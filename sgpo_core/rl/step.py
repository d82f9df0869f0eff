"""One training step: the problems that its strategy asks for, rolled out until the strategy has a batch."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from sgpo_core.rl.environment import Environment
from sgpo_core.rl.roll_out import Sample, roll_out
from sgpo_core.rl.strategies.sources import Draw, FixedPlan
from sgpo_core.rl.trajectory import Problem, Trajectory, group_of
from sgpo_core.rollout.sampler import Decoding, Request, Rollouts, sample_seeds
from sgpo_core.training.groups import Group, Update


@dataclass
class Step:
    number: int
    sampled: list[list[Trajectory]] = field(default_factory=list)
    """Every group that was drawn, trained on or not."""
    batch: list[Group] = field(default_factory=list)
    reward_model_flops: int = 0
    update: Update = field(default_factory=lambda: Update({}))
    seconds: dict[str, float] = field(default_factory=lambda: {"sample": 0.0, "score": 0.0})
    elapsed: float = 0.0
    """Since the step before. Its batch may have been sampled earlier than that."""
    source_state: dict[str, Any] = field(default_factory=dict)
    """As of this batch, so that a resume draws again whatever was sampled ahead of it."""

    @property
    def trajectories(self) -> list[Trajectory]:
        return [trajectory for group in self.sampled for trajectory in group]

    @property
    def staleness(self) -> set[int]:
        """The numbers of updates that the policies of its tokens lacked."""
        return {self.number - 1 - version for each in self.trajectories for version in set(each.versions)}

    def add(self, draws: list[Draw], groups: list[list[Trajectory]]) -> None:
        """A top-up joins the group that an earlier round began."""
        earlier = {group[0].problem.id: group for group in self.sampled}
        for draw, group in zip(draws, groups, strict=True):
            if draw.first_index and draw.problem_id in earlier:
                earlier[draw.problem_id].extend(group)
            else:
                self.sampled.append(list(group))


Collect = Callable[[list[Draw], Step], list[list[Trajectory]]]
"""Gives a group of scored trajectories for each draw."""


def sampled_steps(source: FixedPlan, collect: Collect, numbers: Iterable[int]) -> Iterator[Step]:
    """Steps with their batches, until the source or the numbers run out."""
    for number in numbers:
        step, batch = Step(number), None
        while batch is None:
            if not (draws := source.next()):
                return
            groups = collect(draws, step)
            step.add(draws, groups)
            batch = source.observe([group_of(group) for group in groups])
        step.batch, step.source_state = batch, source.state
        yield step


@dataclass(frozen=True)
class Collector:
    """Rolls out a step's draws, and adds the time that it took to the step."""

    problem: Callable[[str], Problem]
    environment: Environment
    sample: Sample
    decoding: Decoding
    seed: int
    shape: Callable[[list[list[Trajectory]], Step], list[list[Trajectory]]] = lambda groups, step: groups
    """Gives whole groups the rewards that go beyond the verifier's."""

    def __call__(self, draws: list[Draw], step: Step) -> list[list[Trajectory]]:
        started, sampling = perf_counter(), 0.0

        def timed(requests: Sequence[Request], decoding: Decoding) -> Rollouts:
            nonlocal sampling
            since = perf_counter()
            yield from self.sample(requests, decoding)
            sampling += perf_counter() - since

        problems = [self.problem(draw.problem_id) for draw in draws]
        seeds = [sample_seeds(self.seed, "train", step.number, draw.problem_id, draw.indices) for draw in draws]
        groups: list[list[Trajectory]] = [[] for _ in draws]
        scored = roll_out(problems, seeds, self.environment, timed, self.decoding)
        for place, trajectory in sorted(scored, key=lambda placed: placed[1].index):
            groups[place].append(trajectory)
        groups = self.shape(groups, step)
        step.seconds["sample"] += sampling
        step.seconds["score"] += perf_counter() - started - sampling
        return groups
