"""What the stages that train share. They run the loop, and store its record and its state wherever it may go on.

A phase's key names its path. The end of that path is stored under the key, and a place on the way under KEY-STEP,
whether a checkpoint or a limit stopped there. So a longer limit goes on from a shorter one, as from a crash.
"""

import sys
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any

from sgpo_core.config.resources import CheckpointSettings
from sgpo_core.cost.ledger import Cost
from sgpo_core.engines.failures import explaining_memory
from sgpo_core.errors import InputError
from sgpo_core.rl.loop import train
from sgpo_core.rl.schedule import Schedule
from sgpo_core.rl.step import Step, Steps
from sgpo_core.stages import rollouts
from sgpo_core.stages.held_out import HeldOut
from sgpo_core.stages.keys import Unkeyed
from sgpo_core.stages.limits import Limits
from sgpo_core.stages.log import Log
from sgpo_core.stages.shelf import Shelf
from sgpo_core.stages.stage import Stage
from sgpo_core.stages.states import PARTS, States, require_disk, step_key
from sgpo_core.stages.step_log import StepLog
from sgpo_core.stages.stopping import StopRequested, StopSignals
from sgpo_core.stages.stored_answers import TrainingAnswers
from sgpo_core.stages.weights import Trainable, Weights
from sgpo_core.stages.workers import Workers
from sgpo_core.store.artifact import Artifact
from sgpo_core.store.records import Role
from sgpo_core.training.options import UpdateOptions


@dataclass(frozen=True)
class Saving:
    checkpoints: CheckpointSettings
    peak_bytes: Callable[[], int]
    """Of the whole run."""
    rollout_groups: int | None = 0
    ends_epoch: bool = True
    follows_epoch: bool = False


@dataclass(frozen=True, eq=False, kw_only=True)
class TrainingStage(Trainable):
    kind, is_cheap = "phase", False

    start: Weights
    parent: Weights | None = None
    """It goes on from its parent's state. Without one it begins at `start`, with a new optimizer."""
    seed: int
    resources: dict[str, Any]
    """Those that can change a result."""
    stop: tuple[str, ...]
    """The trained model's files name these as its ends of an answer."""
    saving: Unkeyed[Saving]
    limits: Unkeyed[Limits] = field(default_factory=Limits)
    held_out: Unkeyed[HeldOut | None] = None
    answers: Unkeyed[TrainingAnswers | None] = None
    """The whole run's, to draft from."""

    @property
    @abstractmethod
    def lora(self) -> bool: ...

    @property
    @abstractmethod
    def schedule(self) -> Schedule: ...

    @abstractmethod
    def options(self, start: str) -> UpdateOptions: ...

    @abstractmethod
    def steps(self, state: dict[str, Any], numbers: range, workers: Workers) -> Steps:
        """With their batches. The source's state is empty at the stage's beginning."""

    @abstractmethod
    def cost(self, step: Step, devices: int) -> Cost: ...

    @abstractmethod
    def done(self, record: StepLog) -> tuple[int, int]:
        """How many of its rows have been trained on, of how many."""

    @abstractmethod
    def show(self, record: StepLog, step: Step, log: Log) -> None:
        """Completes the record of the step that was just taken, and tells the user of it."""

    def progress(self, record: StepLog) -> float:
        """The share of the whole run that is done, for the learning rate."""
        return 0.0

    @property
    def parts(self) -> tuple[str, ...]:
        """Those that training goes on from. With LoRA the optimizer's holds the adapters too."""
        return ("optimizer",) if self.lora else PARTS

    def parts_at(self, is_end: bool) -> tuple[str, ...]:
        return self.parts

    def reason_to_stop(self, record: StepLog, but_last: int = 0, key: str | None = None) -> str | None:
        """The setting of the budget or the patience that these steps have used up."""
        rows, first = record.steps[: max(len(record.steps) - but_last, 0)], record.step - len(record.steps) + 1
        if self.held_out and self.held_out.has_stalled(key or self.key, range(first, first + len(rows))):
            return "eval.patience"
        return self.limits.spent(rows)

    def reason_at(self, artifact: Artifact, but_last: int = 0) -> str | None:
        may_stop = self.limits.max_flops or self.limits.max_hours or (self.held_out and self.held_out.insists)
        key = artifact.key.partition("-")[0]  # The artifact may be that of this stage as it was redone.
        return self.reason_to_stop(StepLog.read(artifact.path), but_last, key) if may_stop else None

    def ends_training(self, artifact: Artifact) -> bool:
        return artifact.facts["last_step"] == self.limits.max_steps or bool(self.reason_at(artifact))

    def find(self, shelf: Shelf) -> Artifact | None:
        shelf.keep(rollouts.KIND, f"{self.key}-")
        for record in self._on_the_way(shelf):
            may_end = record.facts["resumable"] or record.facts["last_step"] == self.limits.max_steps
            if record.key == self.key or (may_end and self.ends_training(record)):
                is_whole = all(shelf.find(kind, record.key) for kind in ("phase", *self.needs))
                return record if is_whole else None
        return None

    def lacking(self, shelf: Shelf, workers: Workers) -> list[tuple[Stage, Role]]:
        if self.parent and workers.group.holds(self.parent.identity()):
            return []
        behind = self.parent.lacking(shelf, *self.parts) if self.parent and not self._resumable(shelf) else []
        return behind or self.start.lacking(shelf)

    def needs_devices(self, shelf: Shelf) -> bool:
        return True

    def store(self, shelf: Shelf, workers: Workers, log: Log, lock: ExitStack) -> Artifact:
        with explaining_memory(), StopSignals() as signals:
            with signals.abandoning():
                record = self._begin(shelf, workers, log)
            return _Training(self, shelf, workers, log, record, signals).run(lock)

    def recorded(self, shelf: Shelf) -> Iterator[Artifact]:
        """Its records, the furthest first. They are not claimed, since they may be other runs'."""
        keys = sorted(shelf.store.keys(self.kind, self.key), key=lambda key: (key == self.key, key), reverse=True)
        return filter(None, (shelf.store.find(self.kind, key) for key in keys))

    def _on_the_way(self, shelf: Shelf) -> Iterator[Artifact]:
        """The records that this run would pass or end at, the furthest first."""
        for record in self.recorded(shelf):
            steps = range(record.facts["first_step"], record.facts["last_step"] + 1)
            if record.facts["last_step"] > (self.limits.max_steps or sys.maxsize):
                continue
            if self.held_out and self.held_out.insists and not self.held_out.can_score(self.key, steps):
                continue
            # The steps that have begun to sample are still taken once a budget is used up.
            if not self.reason_at(record, but_last=self.schedule.max_staleness + 1):
                yield record

    def _resumable(self, shelf: Shelf) -> Artifact | None:
        for record in self._on_the_way(shelf):
            is_there = record.facts["resumable"] and all(
                shelf.store.path(own, record.key).is_dir() for own in self.parts
            )
            if is_there and all(shelf.find(kind, record.key) for kind in ("phase", *self.parts)):
                return record
        return None

    def _begin(self, shelf: Shelf, workers: Workers, log: Log) -> StepLog:
        """Brings the learner to where the stage begins, or to the furthest state on its way."""
        self.limits.require_room()
        parent = self.parent.made if self.parent else None
        if resumed := self._resumable(shelf):
            record = StepLog.read(resumed.path)
            log.say(f"{log.name}: going on from step {record.step}.")
        else:
            record = StepLog(parent.facts["last_step"] if parent else 0)
            if self.parent and not self.parent.stage:
                log.say(f"{log.name}: going on from step {record.step} of the earlier run.")
        key = resumed.key if resumed else parent.key if parent else None

        def files() -> tuple[UpdateOptions, tuple[Path | None, Path] | None]:
            shelf.settle()
            if key and not all(shelf.find(part, key) for part in self.parts):
                raise InputError(f"{log.name} goes on from optimizer/{key}, which the store does not have.")
            weights, optimizer = (shelf.store.path(part, key or "") for part in PARTS)
            if self.answers and workers.reserve().draft_tokens:
                self.answers.restore(optimizer if key else None)
            return self.options(self.start.folder(shelf)), (None if self.lora else weights, optimizer) if key else None

        require_disk(shelf, self.saving.peak_bytes())
        workers.running().have_state(self.key, key or step_key(self.key, 0), files, record.step)
        return record


class _Training:
    """One pass of a stage through the loop."""

    def __init__(
        self, stage: TrainingStage, shelf: Shelf, workers: Workers, log: Log, record: StepLog, signals: StopSignals
    ) -> None:
        self._stage, self._shelf, self._workers, self._log = stage, shelf, workers, log
        self._record, self._signals, manifest = record, signals, stage.manifest(log.name)
        self._states = States(shelf, workers, manifest, stage.start.model, stage.stop, stage.lora, stage.answers)
        self._started = self._saved_at = monotonic()
        self._saved_step, self._resumable = record.step, True
        furthest = next(stage.recorded(shelf), None)
        self._known = {row["step"]: row for row in StepLog.read(furthest.path).steps} if furthest else {}
        last = max(self._known, default=record.step)
        self._rollouts = rollouts.RolloutWriter(shelf, manifest, stage.saving.rollout_groups, last)

    def run(self, lock: ExitStack) -> Artifact:
        stage, record = self._stage, self._record
        numbers = range(record.step + 1, (stage.limits.max_steps or sys.maxsize - 1) + 1)
        schedule = replace(
            stage.schedule,
            needs_sampler=lambda step: bool(stage.held_out and stage.held_out.is_due(step)),
            waiting=self._signals.abandoning,
            progress=partial(stage.progress, record),
            should_stop=lambda: bool(stage.reason_to_stop(record)),
        )
        self._score(range(record.step - len(record.steps) + 1, record.step + 1))
        steps = stage.steps(record.source, numbers, self._workers)
        with self._rollouts:
            try:
                for step in train(steps, self._workers.group, schedule):
                    self._took(step)
            except StopRequested:
                if record.step > self._saved_step:
                    self._log.say(f"Stopping: saving step {record.step} first.")
                    self._save(stage.parts)
                self._shelf.settle()
                raise
            record.source = steps.last_state or record.source
            done, rows = stage.done(record)
            if is_end := done == rows:
                self._workers.group.end_phase()
            saving = stage.saving
            is_model = saving.ends_epoch or saving.checkpoints.keep == "all" or "weights" in stage.needs
            is_model = is_model or record.step == stage.limits.max_steps or bool(stage.reason_to_stop(record))
            parts = {*stage.parts_at(is_end)} if is_end or self._resumable else set()
            return self._save(parts | {"weights"} if is_model else parts, is_end, lock)

    def _took(self, step: Step) -> None:
        stage, record, self._resumable = self._stage, self._record, step.resumable
        record.add(step, cost := stage.cost(step, self._workers.reserve().ranks))
        self._log.spend(cost)
        # A step that is taken again keeps its first row, so that a limit on time falls where it fell.
        record.steps[-1] = self._known.get(step.number, record.steps[-1])
        self._rollouts.add(step)
        stage.show(record, step, self._log)
        self._score([step.number])
        # A limit that cuts the next block short leaves no state in it from which a longer run could go on.
        left = (stage.limits.max_steps or 0) - step.number
        is_last_chance = stage.schedule.in_blocks and 0 < left <= stage.schedule.max_staleness
        is_time = monotonic() - self._saved_at >= stage.saving.checkpoints.every_seconds
        if step.resumable and (is_time or is_last_chance):
            self._save(stage.parts)

    def _score(self, steps: range | list[int]) -> None:
        for best, beaten in self._stage.held_out.catch_up(self._stage.key, steps) if self._stage.held_out else ():
            self._states.save(best, ["weights"], partial(evict_beaten, self._shelf, beaten))

    def _save(self, parts: set[str] | tuple[str, ...], is_end: bool = False, lock: ExitStack | None = None) -> Artifact:
        """The record comes first. Saving the state evicts what the record could otherwise be rebuilt from."""
        stage, record, shelf = self._stage, self._record, self._shelf
        self._rollouts.finish()
        shelf.settle()
        key, resumable = stage.key if is_end else step_key(stage.key, record.step), is_end or self._resumable
        record.write(draft := shelf.draft())
        layout = self._workers.reserve()
        facts = record.facts() | {"resumable": resumable, "engines": str(layout), "precision": layout.precision}
        manifest = stage.manifest(self._log.name, key=key, facts=facts, seconds=monotonic() - self._started)
        artifact = shelf.publish(draft, manifest)
        best = stage.held_out.best if stage.held_out else None
        self._states.save(key, parts, partial(self._evict, key, best) if resumable else lambda: None, lock)
        self._saved_step, self._saved_at = record.step, monotonic()
        return artifact

    def _evict(self, newest: str, best: str | None) -> None:
        """Once a later state is stored, nothing in this run needs the earlier ones."""
        self._states.evict_steps(newest, best)
        saving, parent = self._stage.saving, self._stage.parent
        # A parent without a stage is another run's end.
        if parent and parent.stage and saving.checkpoints.keep != "all":
            keeps_weights = saving.follows_epoch and saving.checkpoints.keep == "epochs"
            for part in ("optimizer",) if keeps_weights else reversed(PARTS):
                self._shelf.lease.evict(part, parent.identity())


def evict_beaten(shelf: Shelf, key: str | None) -> None:
    """Weights that are also a checkpoint's go when that does."""
    if key and not shelf.is_dry and f"optimizer/{key}" not in shelf.lease.claimed_alone():
        shelf.lease.evict("weights", key)
