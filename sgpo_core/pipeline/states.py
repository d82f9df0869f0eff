"""A phase's weights and optimizer state in the store: saving, finding and evicting them."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import psutil

from sgpo_core.pipeline.run import Run
from sgpo_core.pipeline.step_log import StepLog
from sgpo_core.store.artifact import Artifact, Manifest

PARTS = ("weights", "optimizer")


def state_bytes(run: Run) -> int:
    """float32 weights and, unless only adapters train, two moments for each."""
    return run.model.shape.parameters * (4 if run.settings.train.lora_rank else 12)


class States:
    """Files are written, hashed and published in the background, while training goes on."""

    def __init__(self, run: Run, phase: Manifest) -> None:
        self._run, self._phase = run, phase
        self._prefix = f"{phase.key}-"

    def part(self, kind: str) -> Artifact | None:
        return self._run.find(kind, self._phase.key)

    def whole(self) -> tuple[Path, Path] | None:
        weights, optimizer = map(self.part, PARTS)
        return (weights.path, optimizer.path) if weights and optimizer else None

    def latest_checkpoint(self) -> Artifact | None:
        keys = reversed(self._run.store.keys("checkpoint", self._prefix))
        return next(filter(None, (self._run.store.find("checkpoint", key) for key in keys)), None)

    def save_checkpoint(self, log: StepLog, afterwards: Callable[[], None]) -> None:
        draft, key = self._run.lease.draft(), f"{self._prefix}{log.step:08}"
        log.write(draft)
        facts = log.facts()

        def publish() -> None:
            self._publish(draft, "checkpoint", key, **facts)
            self._remove_checkpoints(but=key)
            afterwards()

        self._save(draft / "weights", draft / "optimizer", publish, ExitStack())

    def save_final(self, held: ExitStack, afterwards: Callable[[], None]) -> None:
        """Takes over what `held` holds, so that other runs wait for the state rather than rebuild it."""
        drafts = [self._run.lease.draft() for _ in PARTS]

        def publish() -> None:
            for kind, draft in zip(PARTS, drafts, strict=True):
                self._run.lease.claim(kind, self._phase.key)
                self._publish(draft, kind, self._phase.key)
            self._remove_checkpoints()
            afterwards()

        self._save(drafts[0], drafts[1], publish, held)

    def evict(self, *kinds: str) -> None:
        for kind in kinds:
            self._run.lease.evict(kind, self._phase.key)

    def _save(self, weights: Path, optimizer: Path, publish: Callable[[], None], held: ExitStack) -> None:
        run = self._run
        run.settle()
        weights.mkdir(exist_ok=True)
        optimizer.mkdir(exist_ok=True)
        run.model.describe_into(weights, run.model.stop_ids(run.settings.sampling.stop))
        room_for_a_copy = psutil.virtual_memory().available > 2 * state_bytes(run)
        written = run.engines().save(weights, optimizer, room_for_a_copy)
        locks = held.pop_all()

        def finish() -> None:
            with locks:
                written.result()
                publish()

        run.in_background(finish)

    def _publish(self, draft: Path, kind: str, key: str, **facts: object) -> None:
        own = {"kind": kind, "key": key, "facts": facts, "parents": [f"phase/{self._phase.key}"]}
        self._run.store.publish(draft, self._phase.model_copy(update=own))

    def _remove_checkpoints(self, but: str = "") -> None:
        for key in self._run.store.keys("checkpoint", self._prefix):
            if key != but:
                self._run.store.remove("checkpoint", key)
