"""A phase's weights and optimizer state in the store: saving, finding and evicting them."""

import shutil
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from sgpo_core.cores import available_memory
from sgpo_core.stages.model_source import ModelSource
from sgpo_core.stages.step_log import StepLog
from sgpo_core.stages.workspace import Workspace
from sgpo_core.store.artifact import Artifact, Manifest


def state_bytes(model: ModelSource, lora: bool) -> int:
    """float32 weights and, unless only adapters train, two moments for each."""
    return model.shape.parameters * (4 if lora else 12)


def step_key(phase: str, step: int) -> str:
    return f"{phase}-{step:08}"


@dataclass(frozen=True)
class States:
    """Files are written, hashed and published in the background, while training goes on."""

    workspace: Workspace
    phase: Manifest
    model: ModelSource
    stop: tuple[str, ...]
    lora: bool
    """The optimizer's part then holds the adapters too, and training goes on from it alone."""

    @property
    def parts(self) -> tuple[str, ...]:
        """Those that training goes on from."""
        return ("optimizer",) if self.lora else ("weights", "optimizer")

    def part(self, kind: str) -> Artifact | None:
        return self.workspace.find(kind, self.phase.key)

    def whole(self) -> tuple[Path | None, Path] | None:
        found = {kind: part.path for kind in self.parts if (part := self.part(kind))}
        return (found.get("weights"), found["optimizer"]) if len(found) == len(self.parts) else None

    def latest_checkpoint(self) -> Artifact | None:
        store = self.workspace.store
        return next(filter(None, (store.find("checkpoint", key) for key in reversed(self._checkpoints()))), None)

    def of_checkpoint(self, checkpoint: Artifact) -> tuple[Path | None, Path]:
        return None if self.lora else checkpoint.path / "weights", checkpoint.path / "optimizer"

    def require_space(self) -> None:
        """For a checkpoint, and the state that replaces it."""
        store, needed = self.workspace.store, 2 * state_bytes(self.model, self.lora)
        if shutil.disk_usage(store.root).free < needed:
            # A state that is still being written evicts others once it is there.
            self.workspace.settle()
        store.require_space(needed, "Training")

    def save_checkpoint(self, log: StepLog, afterwards: Callable[[], None]) -> None:
        draft, key, facts = self.workspace.lease.draft(), step_key(self.phase.key, log.step), log.facts()
        log.write(draft)

        def publish() -> None:
            self._publish(draft, "checkpoint", key, **facts)
            self._remove_checkpoints(but=key)
            afterwards()

        self._save({kind: draft / kind for kind in self.parts}, publish, ExitStack())

    def save_final(self, lock: ExitStack, afterwards: Callable[[], None], as_model: bool) -> None:
        """Takes over the lock, so that other runs wait for the state rather than rebuild it."""
        as_model = as_model or self.workspace.checkpoints.keep == "all"
        drafts = {kind: self.workspace.lease.draft() for kind in (("weights", "optimizer") if as_model else self.parts)}

        def publish() -> None:
            for kind, draft in drafts.items():
                self.workspace.lease.claim(kind, self.phase.key)
                self._publish(draft, kind, self.phase.key)
            self._remove_checkpoints()
            afterwards()

        self._save(drafts, publish, lock)

    def save_step(self, step: int, afterwards: Callable[[], None]) -> None:
        """The weights alone, as a model."""
        draft, key = self.workspace.lease.draft(), step_key(self.phase.key, step)

        def publish() -> None:
            self._publish(draft, "weights", key)
            afterwards()

        self._save({"weights": draft}, publish, ExitStack())

    def evict(self, *kinds: str) -> None:
        for kind in kinds if self.workspace.checkpoints.keep != "all" else ():
            self.workspace.lease.evict(kind, self.phase.key)

    def _save(self, folders: dict[str, Path], publish: Callable[[], None], lock: ExitStack) -> None:
        self.workspace.settle()
        for folder in folders.values():
            folder.mkdir(exist_ok=True)
        if weights := folders.get("weights"):
            self.model.describe_into(weights, self.model.stop_ids(self.stop))
        room_for_a_copy = available_memory() > 2 * state_bytes(self.model, self.lora)
        written = self.workspace.workers.engines.save(weights, folders.get("optimizer"), room_for_a_copy)
        held = lock.pop_all()

        def finish() -> None:
            with held:
                written.result()
                publish()

        self.workspace.in_background(finish)

    def _publish(self, draft: Path, kind: str, key: str, **facts: object) -> None:
        own = {"kind": kind, "key": key, "facts": facts, "parents": [f"phase/{self.phase.key}"]}
        self.workspace.publish(draft, self.phase.model_copy(update=own))

    def _checkpoints(self) -> list[str]:
        return self.workspace.store.keys("checkpoint", f"{self.phase.key}-")

    def _remove_checkpoints(self, but: str = "") -> None:
        for key in set(self._checkpoints()) - {but}:
            self.workspace.store.remove("checkpoint", key)
