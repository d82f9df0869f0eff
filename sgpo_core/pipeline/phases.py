"""A phase of reinforcement learning as a stage: its key, and where its batches come from."""

from dataclasses import dataclass, fields
from math import ceil
from typing import Any

import polars as pl

from sgpo_core.cost.ledger import PAPER_TRAINING
from sgpo_core.pipeline.collector import Collector
from sgpo_core.pipeline.phase_training import Course
from sgpo_core.pipeline.plans import read_plan
from sgpo_core.pipeline.problems import Problems
from sgpo_core.pipeline.run import Run
from sgpo_core.pipeline.samples import Policy
from sgpo_core.pipeline.stage import Outcome
from sgpo_core.pipeline.states import PARTS
from sgpo_core.pipeline.step_log import StepLog
from sgpo_core.pipeline.training_stage import TrainingStage
from sgpo_core.rewards import verifier_identity
from sgpo_core.rl.strategies.adaptive import AdaptiveSampling
from sgpo_core.rl.strategies.sources import BatchSource, DynamicSampling, FixedPlan
from sgpo_core.store.digests import table_digest
from sgpo_core.training.options import UpdateOptions


@dataclass(frozen=True)
class Phase:
    name: str
    rows: pl.DataFrame
    """problem_id and group_size, in order."""
    ends_epoch: bool


class PhaseStage(TrainingStage):
    def __init__(
        self, run: Run, phase: Phase, problems: Problems, plan: Outcome, parent: Outcome | None, start: Policy
    ) -> None:
        self._before = parent.stage if parent and isinstance(parent.stage, PhaseStage) else None
        super().__init__(run, phase.name, [plan, *([parent] if parent else start.after)], start, self._before)
        self.phase, self.problems = phase, problems
        own_steps = ceil(len(phase.rows) / run.settings.train.batch_prompts)
        self.most_steps: int = own_steps + (self._before.most_steps if self._before else 0)
        """By its end. A source that resamples takes fewer."""

    def settings(self) -> dict[str, Any]:
        settings = self.run.settings
        train = settings.train.model_dump(exclude_none=True, exclude={"max_steps", "critic"})
        if not settings.train.max_staleness:
            del train["max_staleness"]
        if settings.train.max_steps and settings.train.max_steps < self.most_steps:
            train["max_steps"] = settings.train.max_steps
        reward = verifier_identity(settings.reward) | settings.reward.shaping()
        own = {"seed": settings.seed, "train": train, "reward": reward}
        own["sampling"] = settings.sampling.model_dump(mode="json")
        plan = {"dapo": {"max_rounds": settings.plan.max_rounds}, "adaptive": {"strategy": "adaptive"}}
        return own | ({"plan": plan[settings.plan.strategy]} if settings.plan.strategy in plan else {})

    def inputs(self) -> dict[str, Any]:
        rows = self.phase.rows.join(self.problems.frame, on="problem_id", maintain_order="left")
        inputs = {
            "parent": self.parent.key if self.parent else self.start.key(),
            "rows": table_digest(rows, "prompt_key", "group_size"),
            "golds": self.problems.golds_digest(rows),
        }
        others = {"critic": self.run.critic, "reward_model": self.run.reward_model}
        return inputs | {role: model.identity for role, model in others.items() if model}

    def options(self) -> UpdateOptions:
        return update_options(self.run, self.start)

    def course(self, source_state: dict[str, Any]) -> Course:
        run, train = self.run, self.run.settings.train
        return Course(
            self._source(source_state),
            Collector(run, self.problems),
            run.engines(),
            len(self.phase.rows),
            PAPER_TRAINING,
            train.max_steps,
            train.max_staleness,
        )

    def evict_unneeded(self) -> None:
        """Once a later state is stored, nothing in this run needs the parent's."""
        if self._before and self.run.settings.checkpoints.keep != "all":
            self._before.states.evict(*(["optimizer"] if self._before.phase.ends_epoch else PARTS))

    def note(self, row: dict[str, Any]) -> str:
        return (
            f"step {row['step']}: reward {row['reward']:.2f}, mixed {row['mixed_groups']:.0%}, {row['seconds']:.1f} s"
        )

    def track(self, rows: list[dict[str, Any]]) -> None:
        self.run.trackers.steps(rows)

    def _source(self, state: dict[str, Any]) -> BatchSource:
        plan, batch_prompts = self.run.settings.plan, self.run.settings.train.batch_prompts
        rows: list[Any] = self.phase.rows.rows()
        if plan.strategy == "dapo":
            return DynamicSampling(rows, batch_prompts, plan.max_rounds, **state)
        if plan.strategy == "adaptive":
            if not state and self.parent:
                state = StepLog.read(self.after[-1].artifact.path).source | {"position": 0}
            return AdaptiveSampling(rows, batch_prompts, **state, balanced=self.run.settings.train.objective != "ppo")
        return FixedPlan(rows, batch_prompts, **state)


def update_options(run: Run, start: Policy) -> UpdateOptions:
    """Also fetches the weights that the learner loads."""
    settings, sampling = run.settings, run.settings.sampling
    own = settings.train.model_dump(include={field.name for field in fields(UpdateOptions)})
    own |= {"start": start.folder(), "critic": run.critic and run.critic.with_weights()}
    return UpdateOptions(**own, seed=settings.seed, max_tokens=sampling.max_tokens, temperature=sampling.temperature)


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
