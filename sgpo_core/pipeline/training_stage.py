"""What the stages that train share: a record, weights and optimizer state that may be evicted, and checkpoints."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from copy import copy
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from sgpo_core.cluster.failures import explaining_memory
from sgpo_core.errors import SgpoError
from sgpo_core.pipeline.phase_training import Course, start_phase, train_phase
from sgpo_core.pipeline.run import Run
from sgpo_core.pipeline.samples import Policy
from sgpo_core.pipeline.stage import NotMadeYet, Outcome, Stage
from sgpo_core.pipeline.states import PARTS, States
from sgpo_core.pipeline.stopping import StopSignals
from sgpo_core.store.artifact import Artifact
from sgpo_core.training.options import UpdateOptions


class TrainingStage(Stage):
    kind = "phase"
    needs_model = True

    def __init__(
        self, run: Run, name: str, after: Sequence[Outcome], start: Policy, parent: "TrainingStage | None" = None
    ) -> None:
        """It goes on from its parent's state. Without one it begins at `start`, with a new optimizer."""
        super().__init__(run, name, after)
        self.start, self.parent = start, parent
        self.needs: tuple[str, ...] = ()
        """The parts that must be stored, beside the record, for the stage to count as cached."""
        self.snapshots: Callable[[int, Policy], list[Stage]] = lambda step, policy: []
        """The stages that sample from the weights as they are after a step."""

    @abstractmethod
    def options(self) -> UpdateOptions: ...

    @abstractmethod
    def course(self, source_state: dict[str, Any]) -> Course:
        """The state is empty at the stage's beginning."""

    @abstractmethod
    def evict_unneeded(self) -> None:
        """Runs whenever a state of this stage has been stored."""

    @abstractmethod
    def note(self, row: dict[str, Any]) -> str:
        """A line of progress from a step's row."""

    def track(self, rows: list[dict[str, Any]]) -> None:
        """Sends the steps so far to the trackers."""

    @cached_property
    def states(self) -> States:
        return States(self.run, self.manifest)

    def find(self) -> Artifact | None:
        record = super().find()
        if record is None or not all(map(self.states.part, self.needs)):
            return None
        steps = range(record.facts["first_step"], record.facts["last_step"] + 1)
        return record if all(stage.find() for step in steps for stage in self.snapshots_at(step)) else None

    def snapshots_at(self, step: int) -> list[Stage]:
        """Only the phase itself has these weights, so it draws the samples as it passes."""
        return self.snapshots(step, self.snapshot(step))

    def snapshot(self, step: int) -> Policy:
        def load() -> None:
            if self.run.workers.trained_to != f"{self.key}-{step}":
                raise SgpoError(f"The samples of step {step} went missing during the run. Run the same command again.")

        return Policy(lambda: f"{self.key}-{step}", lambda: None, load)

    def prepare(self) -> None:
        """Rebuilds evicted ancestors, back to the nearest one that training can start from."""
        self.start.prepare()
        lacking: list[TrainingStage] = []
        phase: TrainingStage = self
        while phase.parent and not phase.can_start():
            phase = phase.parent
            lacking.append(phase)
        for ancestor in reversed(lacking):
            self.run.events.say(f"{ancestor.name} runs again, since its state was evicted and {self.name} needs it.")
            self.run.execute(ancestor.needing(*PARTS))

    def can_start(self) -> bool:
        if self.parent is None or self.run.workers.trained_to == self.parent.key:
            return True
        self.parent.await_state()
        return bool(self.resumable() or self.parent.states.whole())

    def await_state(self) -> None:
        """A record appears before its state, whose writer holds the lock until that is published too."""
        self.run.settle()
        self.run.store.acquire(self.lock_name(), self.name).release()

    def resumable(self) -> Artifact | None:
        """The latest checkpoint, unless samples that are wanted from an earlier step are missing."""
        if checkpoint := self.states.latest_checkpoint():
            steps = range(checkpoint.facts["first_step"], checkpoint.facts["last_step"] + 1)
            if all(stage.find() for step in steps for stage in self.snapshots_at(step)):
                return checkpoint
        return None

    def needing(self, *parts: str) -> Self:
        stage = copy(self)
        stage.needs = parts
        return stage

    def publish(self) -> Artifact:
        """The record comes first. Saving the state evicts what the record could otherwise be rebuilt from."""
        with explaining_memory(), StopSignals() as self._signals:
            record = super().publish()
            self.states.save_final(self.held, self.evict_unneeded)
        return record

    def build(self, folder: Path) -> dict[str, Any]:
        with self._signals.abandoning():
            log = start_phase(self)
        train_phase(self, log, self._signals)
        log.write(folder)
        return log.facts() | {"engines": str(self.run.workers.reserve())}

    def weights(self) -> Path:
        self.run.settle()
        if not (weights := self.states.part("weights")):
            raise NotMadeYet
        return weights.path

    def policy(self, outcome: Outcome) -> Policy:
        """The weights at its end."""
        run = self.run

        def prepare() -> None:
            if run.workers.trained_to != self.key:
                self.await_state()
                if not self.states.part("weights"):
                    run.execute(self.needing("weights"))

        def load() -> None:
            if run.workers.trained_to != self.key:
                run.workers.trained_to = None
                run.engines().use_weights(str(self.weights()))

        return Policy(lambda: self.key, prepare, load, (outcome,), lambda: str(self.weights()))
