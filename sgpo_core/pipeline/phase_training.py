"""Runs the loop for one phase, with its log, checkpoints and evaluations along the way."""

from dataclasses import fields
from itertools import count
from time import monotonic
from typing import TYPE_CHECKING, Any

from sgpo_core.config.settings import Settings
from sgpo_core.pipeline.collector import Collector
from sgpo_core.pipeline.run import Run
from sgpo_core.pipeline.states import state_bytes
from sgpo_core.pipeline.step_log import StepLog, step_cost
from sgpo_core.pipeline.stopping import StopRequested, StopSignals
from sgpo_core.training.loop import Step, train
from sgpo_core.training.options import UpdateOptions
from sgpo_core.training.sources import BatchSource, DynamicSampling, FixedPlan

if TYPE_CHECKING:
    from sgpo_core.pipeline.phases import PhaseStage


def train_phase(stage: "PhaseStage", log: StepLog, signals: StopSignals) -> None:
    run, settings = stage.run, stage.run.settings
    source = _source(settings, stage.phase.rows.rows(), log.source)
    last = settings.train.max_steps
    steps = range(log.step + 1, last + 1) if last else count(log.step + 1)
    saved_step, saved_at = log.step, monotonic()
    try:
        for step in train(source, Collector(run, stage.problems, signals), run.engines(), steps):
            _record(stage, log, step)
            run.workers.trained_to = f"{stage.key}-{step.number}"
            for snapshot in stage.snapshots_at(step.number):
                snapshot.make()
            if monotonic() - saved_at >= settings.checkpoints.every_seconds:
                stage.states.save_checkpoint(log, stage.evict_parent)
                saved_step, saved_at = log.step, monotonic()
    except StopRequested:
        if log.step > saved_step:
            run.events.say(f"Stopping: saving step {log.step} first.")
            stage.states.save_checkpoint(log, stage.evict_parent)
        run.settle()
        raise
    run.workers.trained_to = stage.key
    run.events.progress(stage.name, len(stage.phase.rows), len(stage.phase.rows))


def update_options(run: Run) -> UpdateOptions:
    settings = run.settings
    own = settings.train.model_dump(include={field.name for field in fields(UpdateOptions)})
    own["critic"] = run.critic and run.critic.with_weights()
    sampling = settings.sampling
    return UpdateOptions(**own, seed=settings.seed, max_tokens=sampling.max_tokens, temperature=sampling.temperature)


def start_phase(stage: "PhaseStage") -> StepLog:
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
        run.engines().start_training(update_options(run), state, log.step)
    return log


def _source(settings: Settings, rows: list[Any], state: dict[str, Any]) -> BatchSource:
    if settings.plan.strategy == "dapo":
        return DynamicSampling(rows, settings.train.batch_prompts, settings.plan.max_rounds, **state)
    return FixedPlan(rows, settings.train.batch_prompts, **state)


def _record(stage: "PhaseStage", log: StepLog, step: Step) -> None:
    run = stage.run
    cost = step_cost(step, run.model.shape, run.critic.shape if run.critic else None, run.workers.reserve().ranks)
    run.spent["train"] += cost
    row = log.add(step, cost, run.model.tokenizer)
    run.trackers.steps(log.steps)
    note = f"step {step.number}: reward {row['reward']:.2f}, mixed {row['mixed_groups']:.0%}, {row['seconds']:.1f} s"
    run.events.progress(stage.name, step.source_state["position"], len(stage.phase.rows), note)
