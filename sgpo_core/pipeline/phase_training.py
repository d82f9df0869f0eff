"""Runs the loop for one stage, with its log, checkpoints and evaluations along the way."""

from dataclasses import dataclass
from itertools import count
from time import monotonic
from typing import TYPE_CHECKING

from sgpo_core.pipeline.states import state_bytes
from sgpo_core.pipeline.step_log import StepLog, step_cost
from sgpo_core.pipeline.stopping import StopRequested, StopSignals
from sgpo_core.rl.loop import Schedule, Trainer, train
from sgpo_core.rl.step import Collect, Step
from sgpo_core.rl.strategies.sources import BatchSource

if TYPE_CHECKING:
    from sgpo_core.pipeline.training_stage import TrainingStage


@dataclass(frozen=True)
class Course:
    """What a stage puts into the loop."""

    source: BatchSource
    collect: Collect
    trainer: Trainer
    rows: int
    paper_flops: int
    """Per parameter and token."""
    max_steps: int | None = None
    max_staleness: int = 0


def train_phase(stage: "TrainingStage", log: StepLog, signals: StopSignals) -> None:
    run, settings = stage.run, stage.run.settings
    course = stage.course(log.source)
    last = course.max_steps
    steps = range(log.step + 1, last + 1) if last else count(log.step + 1)
    saved_step, saved_at = log.step, monotonic()
    schedule = Schedule(
        course.max_staleness,
        overlap=bool(course.max_staleness) and run.workers.reserve().separate,
        needs_sampler=lambda step: bool(stage.snapshots_at(step)),
        waiting=signals.abandoning,
    )
    try:
        for step in train(course.source, course.collect, course.trainer, steps, schedule):
            _record(stage, course, log, step)
            run.workers.trained_to = f"{stage.key}-{step.number}"
            for snapshot in stage.snapshots_at(step.number):
                snapshot.make()
            if monotonic() - saved_at >= settings.checkpoints.every_seconds:
                stage.states.save_checkpoint(log, stage.evict_unneeded)
                saved_step, saved_at = log.step, monotonic()
    except StopRequested:
        if log.step > saved_step:
            run.events.say(f"Stopping: saving step {log.step} first.")
            stage.states.save_checkpoint(log, stage.evict_unneeded)
        run.settle()
        raise
    run.workers.trained_to = stage.key
    run.events.progress(stage.name, course.rows, course.rows)


def start_phase(stage: "TrainingStage") -> StepLog:
    """Brings the learner to where the phase begins, or to its latest checkpoint."""
    run, parent = stage.run, stage.parent
    run.settle()
    # A checkpoint, and the state that replaces it.
    run.store.require_space(2 * state_bytes(run), "Training")
    run.lease.claim("checkpoint", f"{stage.key}-")
    log, state = StepLog(), None
    in_memory = parent is not None and run.workers.trained_to == parent.key
    if checkpoint := stage.resumable():
        log, in_memory = StepLog.read(checkpoint.path), False
        state = (checkpoint.path / "weights", checkpoint.path / "optimizer")
        run.events.say(f"{stage.name}: going on from step {log.step}.")
    elif parent is not None:
        log.step = stage.after[-1].facts["last_step"]
        state = None if in_memory else parent.states.whole()
        assert in_memory or state, "prepare() made the parent's state, and this run's claim keeps it"
    run.workers.trained_to = None
    if not in_memory:
        run.engines().start_training(stage.options(), state, log.step)
    return log


def _record(stage: "TrainingStage", course: Course, log: StepLog, step: Step) -> None:
    run = stage.run
    critic = run.critic.shape if run.critic else None
    cost = step_cost(step, run.model.shape, critic, run.workers.reserve().ranks, course.paper_flops)
    run.spent["train"] += cost
    row = log.add(step, cost, run.model.tokenizer)
    run.events.progress(stage.name, step.source_state["position"], course.rows, stage.note(row))
    stage.track(log.steps)
