"""A training phase as a stage: its key, and what must exist before it can run."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from math import ceil
from pathlib import Path
from typing import Any

import polars as pl

from sgpo_core.errors import SgpoError
from sgpo_core.pipeline.phase_training import start_phase, train_phase
from sgpo_core.pipeline.plans import read_plan
from sgpo_core.pipeline.problems import Problems
from sgpo_core.pipeline.run import Run
from sgpo_core.pipeline.samples import Policy
from sgpo_core.pipeline.stage import NotMadeYet, Outcome, Stage
from sgpo_core.pipeline.states import PARTS, States
from sgpo_core.pipeline.stopping import StopSignals
from sgpo_core.rewards import verifier_identity
from sgpo_core.store.artifact import Artifact
from sgpo_core.store.digests import table_digest
from sgpo_core.workers.failures import explaining_memory


@dataclass(frozen=True)
class Phase:
    name: str
    rows: pl.DataFrame
    """problem_id and group_size, in order."""
    ends_epoch: bool


class PhaseStage(Stage):
    kind = "phase"
    needs_model = True

    def __init__(self, run: Run, phase: Phase, problems: Problems, plan: Outcome, parent: Outcome | None) -> None:
        super().__init__(run, phase.name, [plan, *filter(None, [parent])])
        self.phase, self.problems = phase, problems
        self.parent = parent.stage if parent and isinstance(parent.stage, PhaseStage) else None
        self.needs: tuple[str, ...] = ()
        """The parts that must be stored, beside the record, for the phase to count as cached."""
        self.snapshots: Callable[[int, Policy], list[Stage]] = lambda step, policy: []
        """The stages that sample from the weights as they are after a step."""
        own_steps = ceil(len(phase.rows) / run.settings.train.batch_prompts)
        self.most_steps: int = own_steps + (self.parent.most_steps if self.parent else 0)
        """By its end. A source that resamples takes fewer."""

    def settings(self) -> dict[str, Any]:
        settings = self.run.settings
        train = settings.train.model_dump(exclude_none=True, exclude={"max_steps", "critic"})
        if settings.train.max_steps and settings.train.max_steps < self.most_steps:
            train["max_steps"] = settings.train.max_steps
        own = {"seed": settings.seed, "train": train, "reward": verifier_identity(settings.reward)}
        own["sampling"] = settings.sampling.model_dump(mode="json")
        return own | ({"plan": {"max_rounds": settings.plan.max_rounds}} if settings.plan.strategy == "dapo" else {})

    def inputs(self) -> dict[str, Any]:
        rows = self.phase.rows.join(self.problems.frame, on="problem_id", maintain_order="left")
        inputs = {
            "parent": self.parent.key if self.parent else self.run.model.identity,
            "rows": table_digest(rows, "prompt_key", "group_size"),
            "golds": self.problems.golds_digest(rows),
        }
        return inputs | ({"critic": self.run.critic.identity} if self.run.critic else {})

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
        lacking, phase = [], self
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

    def needing(self, *parts: str) -> "PhaseStage":
        stage = copy(self)
        stage.needs = parts
        return stage

    def publish(self) -> Artifact:
        """The record comes first. Saving the state evicts what the record could otherwise be rebuilt from."""
        with explaining_memory(), StopSignals() as self._signals:
            record = super().publish()
            self.states.save_final(self.held, self.evict_parent)
        return record

    def build(self, folder: Path) -> dict[str, Any]:
        with self._signals.abandoning():
            log = start_phase(self)
        train_phase(self, log, self._signals)
        log.write(folder)
        return log.facts() | {"engines": str(self.run.workers.reserve())}

    def evict_parent(self) -> None:
        """Once a later state is stored, nothing in this run needs the parent's."""
        if self.parent and self.run.settings.checkpoints.keep != "all":
            self.parent.states.evict(*(["optimizer"] if self.parent.phase.ends_epoch else PARTS))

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

        return Policy(lambda: self.key, prepare, load, (outcome,))


def phases_of(plan: Outcome, epoch: int) -> list[Phase]:
    parts = read_plan(plan).filter(epoch=epoch).partition_by("phase")
    phases = []
    for rows in parts:
        sizes = rows["group_size"].unique()
        name = f"g{sizes[0]}" if len(sizes) == 1 else "mixed"
        # Without adaptive groups, the phases of an epoch share a size.
        if sum(part["group_size"][0] == sizes[0] for part in parts) > 1:
            name += f"-part{rows['phase'][0]}"
        phases.append(Phase(f"train-epoch{epoch}-{name}", rows.select("problem_id", "group_size"), rows is parts[-1]))
    return phases
