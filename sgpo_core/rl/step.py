"""One training step, and what the loop takes its steps from."""

from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any

from sgpo_core.cost.work import Work
from sgpo_core.rl.trajectory import Trajectory
from sgpo_core.rollout.sample_queue import Usage
from sgpo_core.training.groups import Group, Update


@dataclass
class Step:
    number: int
    sampled: list[list[Trajectory]] = field(default_factory=list)
    """Every group that was drawn, trained on or not."""
    batch: list[Group] = field(default_factory=list)
    reward_model_flops: int = 0
    teacher_work: Work = field(default_factory=Work)
    """Of a teacher on a server."""
    update: Update = field(default_factory=lambda: Update({}))
    seconds: dict[str, float] = field(default_factory=lambda: {"sample": 0.0, "score": 0.0})
    elapsed: float = 0.0
    """Since the step before. Its batch may have been sampled earlier than that."""
    decode_passes: int | None = 0
    """The sampler's, over that same time."""
    resumable: bool = True
    """False while steps are in hand that a resume could not sample again from the same weights."""
    source_state: dict[str, Any] = field(default_factory=dict)
    """As of this batch, so that a resume draws again whatever was sampled ahead of it."""

    @property
    def trajectories(self) -> list[Trajectory]:
        return [trajectory for group in self.sampled for trajectory in group]

    @property
    def staleness(self) -> set[int]:
        """The numbers of updates that the policies of its tokens lacked."""
        return {self.number - 1 - version for each in self.trajectories for version in set(each.versions)}


class Steps:
    """Steps whose batches are given. `SampledSteps` are those that take a sampler."""

    def __init__(self, steps: Generator[Step, None, None]) -> None:
        self.generator = steps
        self.last_state: dict[str, Any] | None = None
        """The source's, once it has run out. It may have skipped problems since the last step."""

    @property
    def usage(self) -> Usage:
        return Usage()

    def allow(self, steps: int, continuous: bool) -> None:
        """The sampler's weights are now fresh enough for this many steps, counted from the first."""

    def allow_no_more(self) -> None:
        """The steps that were allowed so far are the last."""

    def stop(self) -> None:
        """Ends the wait of a thread that is in the generator."""
