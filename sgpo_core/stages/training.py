"""What the stages that train share: they run the loop, and store its record, its state and checkpoints on the way."""

import sys
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from time import monotonic
from typing import Any, ClassVar

from sgpo_core.cost.ledger import Cost
from sgpo_core.engines.failures import explaining_memory
from sgpo_core.errors import SgpoError
from sgpo_core.rl.loop import train
from sgpo_core.rl.schedule import Schedule
from sgpo_core.rl.step import Step, Steps
from sgpo_core.stages import rollouts
from sgpo_core.stages.policy import Policy
from sgpo_core.stages.samples import SamplesStage
from sgpo_core.stages.saved_models import whole_model
from sgpo_core.stages.stage import Executor, NotMadeYet, Outcome, Stage
from sgpo_core.stages.states import States
from sgpo_core.stages.step_log import StepLog
from sgpo_core.stages.stopping import StopRequested, StopSignals
from sgpo_core.store.artifact import Artifact
from sgpo_core.training.options import ADAPTER, UpdateOptions


@dataclass(frozen=True, eq=False, kw_only=True)
class TrainingStage(Stage):
    kind = "phase"

    start: Policy
    seed: int
    numerics: dict[str, Any]
    execute: Executor
    """Makes it, or an ancestor, again when a state that was evicted is needed."""
    parent: "Outcome[TrainingStage] | None" = None
    """It goes on from its parent's state. Without one it begins at `start`, with a new optimizer."""
    ends_epoch: bool = True
    max_steps: int | None = None
    needs: tuple[str, ...] = ()
    """The parts that must be stored, beside the record, for the stage to count as cached."""
    snapshots: Callable[[int, Policy], Sequence[SamplesStage]] = field(default=lambda step, policy: ())
    """The stages that sample from the weights as they are after a step."""
    keeps_rollouts: ClassVar[bool] = False

    @property
    @abstractmethod
    def states(self) -> States: ...

    @abstractmethod
    def options(self) -> UpdateOptions: ...

    @abstractmethod
    def steps(self, state: dict[str, Any], numbers: range) -> Steps:
        """With their batches. The source's state is empty at the stage's beginning."""

    @abstractmethod
    def schedule(self) -> Schedule: ...

    @abstractmethod
    def cost(self, step: Step) -> Cost: ...

    @abstractmethod
    def show(self, log: StepLog) -> None:
        """Tells the user of the step that was just taken."""

    @abstractmethod
    def evict_unneeded(self) -> None:
        """Runs whenever a state of this stage has been stored."""

    def progress(self, log: StepLog) -> float:
        """The share of the whole run that is done, for the learning rate."""
        return 0.0

    def reason_to_stop(self, log: StepLog) -> str | None:
        """The setting that ends training before its plan does."""
        return None

    def record(self, log: StepLog, step: Step, samples: Sequence[Outcome[SamplesStage]]) -> None:
        """Adds to the log of a step, whose held-out samples these are."""

    def find(self) -> Artifact | None:
        if self.keeps_rollouts:
            self.workspace.keep(rollouts.KIND, f"{self.key}-")
        record = super().find()
        return record if record and all(map(self.states.part, self.needs)) and self._has_snapshots(record) else None

    def prepare(self) -> None:
        """Rebuilds evicted ancestors, back to the nearest one that training can start from."""
        self.workspace.workers.reserve()
        self.start.prepare()
        lacking: list[TrainingStage] = []
        phase = self
        while phase.parent and not self.workspace.workers.holds(phase.parent.stage.key):
            phase.parent.stage.await_state()
            if phase._resumable() or phase.parent.stage.states.whole():
                break
            lacking.append(phase := phase.parent.stage)
        for ancestor in reversed(lacking):
            message = f"{ancestor.name} runs again, since its state was evicted and {self.name} needs it."
            self.workspace.events.say(message)
            self.execute(replace(ancestor, needs=ancestor.states.parts))

    def await_state(self) -> None:
        """A record appears before its state, whose writer holds the lock until that is published too."""
        self.workspace.settle()
        self.workspace.store.acquire(self.lock_name(), self.name).release()

    def publish(self, lock: ExitStack) -> Artifact:
        """The record comes first. Saving the state evicts what the record could otherwise be rebuilt from."""
        with explaining_memory(), self._signals:
            record = super().publish(lock)
            is_last = self.ends_epoch or self.ends_training(record)
            self.states.save_final(lock, self.evict_unneeded, as_model=is_last or "weights" in self.needs)
        return record

    def ends_training(self, record: Artifact) -> bool:
        return record.facts["last_step"] == self.max_steps or "stopped_by" in record.facts

    def build(self, folder: Path) -> dict[str, Any]:
        workspace, workers = self.workspace, self.workspace.workers
        with self._signals.abandoning():
            log = self._begin()
        numbers = range(log.step + 1, self.max_steps + 1 if self.max_steps else sys.maxsize)
        schedule = replace(self.schedule(), needs_sampler=self._is_sampled, waiting=self._signals.abandoning)
        schedule = replace(
            schedule, progress=lambda: self.progress(log), should_stop=lambda: bool(self.reason_to_stop(log))
        )
        saved_step, saved_at = log.step, monotonic()
        steps = self.steps(log.source, numbers)
        with rollouts.RolloutWriter(workspace, self.manifest, log.step) as kept:
            try:
                for step in train(steps, workers, schedule):
                    log.add(step, cost := self.cost(step))
                    workspace.spent["train"] += cost
                    if self.keeps_rollouts:
                        kept.add(step)
                    self.show(log)
                    self.record(log, step, [snapshot.make() for snapshot in self._snapshots_at(step.number)])
                    if step.resumable and monotonic() - saved_at >= workspace.checkpoints.every_seconds:
                        kept.finish()
                        self.states.save_checkpoint(log, self.evict_unneeded)
                        saved_step, saved_at = log.step, monotonic()
            except StopRequested:
                if log.step > saved_step:
                    workspace.events.say(f"Stopping: saving step {log.step} first.")
                    kept.finish()
                    self.states.save_checkpoint(log, self.evict_unneeded)
                workspace.settle()
                raise
            kept.finish()
        workers.end_phase()
        log.source = steps.last_state or log.source
        log.write(folder)
        stopped = {"stopped_by": reason} if (reason := self.reason_to_stop(log)) else {}
        return log.facts() | stopped | {"engines": str(workers.reserve())}

    def snapshot(self, step: int) -> Policy:
        return Snapshot(self.workspace, self.start.model, f"{self.key}-{step}")

    @cached_property
    def _signals(self) -> StopSignals:
        return StopSignals()

    def _begin(self) -> StepLog:
        """Brings the learner to where the stage begins, or to its latest checkpoint."""
        workspace, parent = self.workspace, self.parent
        workspace.note(self.name, f"{self.kind}/{self.key}")
        workspace.lease.claim("checkpoint", f"{self.key}-")
        if checkpoint := self._resumable():
            log = StepLog.read(checkpoint.path)
            workspace.events.say(f"{self.name}: going on from step {log.step}.")
        else:
            log = StepLog(parent.facts["last_step"] if parent else 0)

        def files() -> tuple[UpdateOptions, tuple[Path | None, Path] | None]:
            workspace.settle()
            if checkpoint:
                return self.options(), self.states.of_checkpoint(checkpoint)
            state = parent.stage.states.whole() if parent else None
            assert state or not parent, "prepare() made the parent's state, and this run's claim keeps it"
            return self.options(), state

        self.states.require_space()
        key = parent.stage.key if parent and not checkpoint else f"{self.key}-{log.step}"
        workspace.running_workers().have_state(self.key, key, files, log.step)
        return log

    def _resumable(self) -> Artifact | None:
        checkpoint = self.states.latest_checkpoint()
        return checkpoint if checkpoint and self._has_snapshots(checkpoint) else None

    def _has_snapshots(self, record: Artifact) -> bool:
        """Only the stage itself has those weights, so it must run again for samples that are missing."""
        steps = range(record.facts["first_step"], record.facts["last_step"] + 1)
        return all(stage.find() for step in steps for stage in self._snapshots_at(step))

    def _snapshots_at(self, step: int) -> Sequence[SamplesStage]:
        return self.snapshots(step, self.snapshot(step))

    def _is_sampled(self, step: int) -> bool:
        return bool(self._snapshots_at(step))


@dataclass(frozen=True, eq=False)
class Snapshot(Policy):
    """The weights after a step, which exist only as training passes it."""

    name: str

    @property
    def key(self) -> str:
        return self.name

    def files(self) -> tuple[str, str | None]:
        raise SgpoError("The samples of a step went missing during the run. Run the same command again.")


@dataclass(frozen=True, eq=False)
class Trained(Policy):
    """The weights at the end of a stage."""

    outcome: Outcome[TrainingStage]

    @classmethod
    def by(cls, outcome: Outcome[TrainingStage]) -> "Trained":
        return cls(outcome.stage.workspace, outcome.stage.start.model, outcome)

    @property
    def key(self) -> str:
        return self.outcome.stage.key

    @property
    def after(self) -> Sequence[Outcome[Stage]]:
        return [self.outcome]

    def prepare(self) -> None:
        stage = self.outcome.stage
        if not self.workspace.workers.holds(self.key):
            stage.await_state()
            if not stage.states.part("weights"):
                stage.execute(replace(stage, needs=("weights",)))

    def folder(self) -> str:
        self.workspace.settle()
        if not (weights := self.outcome.stage.states.part("weights")):
            raise NotMadeYet
        return str(whole_model(self.workspace, weights))

    def files(self) -> tuple[str, str | None]:
        """Merged weights lose most of a small update when a sampler rounds them, so it gets the adapter itself."""
        folder, start = self.folder(), self.outcome.stage.start
        if not (adapter := Path(folder, ADAPTER)).is_dir():
            return folder, None
        return start.folder() if start.after else start.files()[0], str(adapter)
