"""What the stages may ask of the engines, wherever their sampler and their learner run."""

from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Protocol

from sgpo_core.rollout.sample_queue import SampleQueue
from sgpo_core.training.groups import Group, Update
from sgpo_core.training.options import UpdateOptions

SavedState = tuple[Path | None, Path]
"""The folders of the weights and of the optimizer's state. LoRA needs only the latter."""


class Engines(Protocol):
    queue: SampleQueue
    """In front of the sampler."""

    def use_weights(self, folder: str, adapter: str | None = None, version: int = 0) -> None:
        """Ends any training, and gives the sampler a saved model of the base's architecture, with peft's adapter."""

    def rehearse_sync(self) -> None:
        """Raises now if the sampler could not take a learner's weights. It ends as `use_weights` of the base does."""

    def fault_of_drafts(self) -> str | None:
        """Tries them, and says why the sampler should do without."""
        return None

    def start_training(self, options: UpdateOptions, state: SavedState | None, version: int) -> None:
        """From the weights that the options name, or from a saved state. The sampler gets those weights too."""

    def update(self, groups: Sequence[Group], step: int, progress: float = 0.0) -> Update:
        """The sampler sees nothing of it until `sync`."""

    def sync(self, version: int) -> None:
        """Gives the sampler the learner's weights."""

    def save(self, weights: Path | None, optimizer: Path | None, in_background: bool) -> Future[None]:
        """Training may go on at once. To write in the background, the engines take a copy in host memory."""

    def reward_scores(self, folder: str, inputs: Sequence[dict[str, list[int]]]) -> tuple[list[float], int]:
        """A reward model's scores, and the FLOPs that they took."""

    def peak_memory(self) -> int:
        """The most bytes seen in use on any rank's GPU so far. On a CPU it is a rank's peak resident size."""

    def close(self) -> None: ...
