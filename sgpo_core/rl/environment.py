"""An environment answers each turn of the policy, with an observation or with a grade."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Protocol

from sgpo_core.rewards.grade import Attempt, Grade
from sgpo_core.rl.trajectory import Trajectory


class Environment(Protocol):
    """The first observation is the problem's prompt."""

    @property
    def tokenizer(self) -> Any: ...

    def step(self, trajectory: Trajectory) -> Future[Grade] | Future[Sequence[int]]:
        """Returns at once. A grade ends the episode; tokens are shown to the policy, which takes another turn."""


@dataclass(frozen=True)
class OneAnswer:
    """One question, one answer, and the verifier's grade."""

    tokenizer: Any
    grade: Callable[[Attempt], Future[Grade]]

    def step(self, trajectory: Trajectory) -> Future[Grade]:
        return self.grade(trajectory.attempt)
