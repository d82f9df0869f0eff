"""A phase's weights and optimizer state in the store: saving them, evicting them, and the disk that they take."""

from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass

from sgpo_core.cores import available_memory
from sgpo_core.errors import SgpoError
from sgpo_core.stages.model_source import ModelSource
from sgpo_core.stages.shelf import Shelf
from sgpo_core.stages.stored_answers import TrainingAnswers
from sgpo_core.stages.workers import Workers
from sgpo_core.store.artifact import Manifest
from sgpo_core.store.lease import folder_size

PARTS = ("weights", "optimizer")
# For the samples, the rollouts and the logs.
_MARGIN = 1.01


def step_key(phase: str, step: int) -> str:
    return f"{phase}-{step:08}"


def state_bytes(parameters: int, lora: bool) -> int:
    """float32 weights and, unless only adapters train, two moments for each."""
    return parameters * (4 if lora else 12)


def require_disk(shelf: Shelf, peak: int) -> None:
    """The states that this run holds are part of its peak, so they count as free."""

    def room() -> int:
        held = (shelf.store.root / name for name in shelf.lease.claimed_alone() if name.startswith(PARTS))
        return shelf.store.free_space + sum(map(folder_size, held))

    needed = int(peak * _MARGIN)
    if room() >= needed:
        return
    # A state that is still being written counts once it is there.
    shelf.settle()
    if (there := room()) < needed:
        raise SgpoError(
            f"Training needs about {needed / 1e9:.3g} GB of disk space in {shelf.store.root}, and it has "
            f"{there / 1e9:.3g} GB. Run `sgpo artifacts gc`, with --keep-runs to give up older runs. It names the "
            "unfinished ones, which hold states too. Or choose another --store, or set train.lora_rank."
        )


@dataclass(frozen=True)
class States:
    """Files are written, hashed and published in the background, while training goes on."""

    shelf: Shelf
    workers: Workers
    phase: Manifest
    model: ModelSource
    stop: tuple[str, ...]
    lora: bool
    answers: TrainingAnswers | None

    def save(self, key: str, parts: Collection[str], then: Callable[[], None], lock: ExitStack | None = None) -> None:
        """It takes over the lock, so that other runs wait for the state rather than rebuild it."""
        self.shelf.settle()
        is_stored = all(self.shelf.find(part, key) for part in parts)
        drafts = {} if is_stored else {part: self.shelf.draft() for part in parts}
        if weights := drafts.get("weights"):
            self.model.describe_into(weights, self.model.stop_ids(self.stop))
        room_for_a_copy = available_memory() > 2 * state_bytes(self.model.shape.parameters, self.lora)
        engines = self.workers.group.engines
        written = engines.save(weights, drafts.get("optimizer"), room_for_a_copy) if drafts else None
        write_answers = self.answers.writer() if self.answers and "optimizer" in drafts else None
        held = lock.pop_all() if lock else ExitStack()

        def finish() -> None:
            with held:
                if written:
                    written.result()
                if write_answers:
                    write_answers(drafts["optimizer"])
                for part, draft in drafts.items():
                    own = {"kind": part, "key": key, "parents": [f"phase/{key}"]}
                    self.shelf.publish(draft, self.phase.model_copy(update=own))
                then()

        self.shelf.in_background(finish)

    def evict_steps(self, but: str, best: str | None) -> None:
        """The states and records from within the phase that a later one has replaced."""
        for kind in (*reversed(PARTS), "phase"):
            for key in self.shelf.store.keys(kind, f"{self.phase.key}-"):
                if key != but and (kind, key) != ("weights", best):
                    self.shelf.lease.evict(kind, key)
