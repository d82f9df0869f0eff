"""A phase of reinforcement learning as a stage: all that decides its steps, and the parts that it gives the loop."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property
from math import ceil
from statistics import fmean
from typing import Annotated, Any

import polars as pl

from sgpo_core.config.reward import AddedFunction, RewardSettings
from sgpo_core.config.settings import SamplingSettings
from sgpo_core.config.strategies import Strategy
from sgpo_core.config.train import TrainSettings
from sgpo_core.cost.ledger import PAPER_TRAINING, Cost
from sgpo_core.rewards.verifier import Verifier
from sgpo_core.rl.earlier_answers import EarlierAnswers
from sgpo_core.rl.sampled_steps import Collector, SampledSteps
from sgpo_core.rl.schedule import Schedule
from sgpo_core.rl.step import Step, Steps
from sgpo_core.rl.strategies.sources import FixedPlan
from sgpo_core.rl.trajectory import Problem
from sgpo_core.stages.added_functions import AddedFunctions
from sgpo_core.stages.grades import read_difficulty
from sgpo_core.stages.grading import Grading
from sgpo_core.stages.keys import KeyedBy, Unkeyed, but_for
from sgpo_core.stages.limits import Limits
from sgpo_core.stages.log import TRAINING, Log
from sgpo_core.stages.made import Made
from sgpo_core.stages.model_source import ModelSource
from sgpo_core.stages.no_signal import why_no_signal
from sgpo_core.stages.plan import Rows
from sgpo_core.stages.shaping import Shaper
from sgpo_core.stages.states import step_key
from sgpo_core.stages.step_log import STEPS, StepLog, step_cost
from sgpo_core.stages.subset import Subset
from sgpo_core.stages.teacher import Teacher
from sgpo_core.stages.training import TrainingStage
from sgpo_core.stages.users_strategy import UsersStrategy
from sgpo_core.stages.workers import Workers
from sgpo_core.store.artifact import Artifact
from sgpo_core.store.digests import digest
from sgpo_core.training.options import UpdateOptions

_PATIENT_STEPS = 10
_ELSEWHERE = {"max_steps", "max_flops", "max_hours", "critic"}
"""The settings of `train` that a phase reads from other fields."""


@dataclass(frozen=True, eq=False)
class Drawing:
    """Which problems a step samples, and which groups it trains on."""

    strategy: Annotated[Strategy, KeyedBy(lambda strategy: strategy.source)]
    arguments: dict[str, Any]
    users: UsersStrategy | None = None


@dataclass(frozen=True, eq=False)
class AddedRewards:
    """The functions of reward.functions, with the rows that they read."""

    functions: dict[AddedFunction, Verifier]
    problems: Subset
    count_steps: Callable[[], int]
    """Of the whole run."""

    @property
    def steps_planned(self) -> int:
        """Only a function that follows a schedule makes the run's length a part of its path."""
        return self.count_steps() if any(own.reads("max_steps") for own in self.functions.values()) else 1

    def identity(self) -> str | None:
        added = [
            [own.label, own.weight, [name in own.sources for name in self.problems.sources], verifier.identity()]
            for own, verifier in self.functions.items()
        ]
        columns = ["record", *["source"] * any(own.reads("data_source") for own in self.functions.values())]
        return digest([added, self.problems.rows_digest(*columns), self.steps_planned]) if added else None


@dataclass(frozen=True, eq=False, kw_only=True)
class PhaseStage(TrainingStage):
    rows: Rows
    problems: Annotated[Subset, KeyedBy(Subset.as_graded)]
    drawing: Drawing
    train: Annotated[TrainSettings, KeyedBy(lambda train: but_for(train, *_ELSEWHERE))]
    sampling: SamplingSettings
    reward: Annotated[RewardSettings, KeyedBy(RewardSettings.shaping)]
    added: AddedRewards
    critic: ModelSource | None = None
    reward_model: ModelSource | None = None
    teacher: Teacher | None = None
    least_size: Unkeyed[int] = 2
    """Of a group that a user's strategy may ask for."""
    separate: Unkeyed[bool] = False
    """Whether samplers of their own work during the updates."""
    in_blocks: bool = False
    """Otherwise stale steps are sampled in blocks, which takes other steps, unless sampling is continuous."""
    pace: Limits | None = None
    """The limits, where they change the steps and do not only end them."""
    profile: Unkeyed[Made | None] = None
    """Long answers start first where sampling is continuous, and timing decides the batches anyway."""
    earlier: Unkeyed[tuple[Made, ...]] = ()
    """The run's phases so far."""
    steps_before: Unkeyed[int] = 0
    """The most that they can have taken."""

    @property
    def most_steps(self) -> int:
        """Of the whole run, by this phase's end. A strategy that resamples or skips takes fewer."""
        return self.steps_before + ceil(len(self.rows.frame) / self.train.batch_prompts)

    @property
    def expected_key(self) -> str:
        limit = self.limits.max_steps
        return step_key(self.key, limit) if limit and limit < self.most_steps else self.key

    @property
    def lora(self) -> bool:
        return bool(self.train.lora_rank)

    @property
    def schedule(self) -> Schedule:
        own = self.train
        return Schedule(own.max_staleness, own.continuous, self.separate)

    def options(self, start: str) -> UpdateOptions:
        own = self.train.model_dump(include={field.name for field in fields(UpdateOptions)})
        own |= {"start": start, "critic": self.critic and self.critic.with_weights()}
        if self.teacher:
            own |= {"teacher": self.teacher.learners_folder(), "teacher_weight": self.teacher.settings.weight}
        return UpdateOptions(**own, seed=self.seed, **self.sampling.model_dump(include={"max_tokens", "temperature"}))

    def steps(self, state: dict[str, Any], numbers: range, workers: Workers) -> Steps:
        source = self._source(_but_pending(state or self._inherited_state()))
        return SampledSteps(source, self.collector(workers, source.cooling), numbers, state.get("pending", ()))

    def collector(self, workers: Workers, cooling: float = 1) -> Collector:
        """It may be called from another thread, where nothing may start engines or graders."""
        problems, sampling, engines = self.problems, self.sampling, workers.running().engines
        grading = Grading(workers, problems)
        functions = AddedFunctions(workers, self.added.functions, self.added.steps_planned)
        decoding = problems.model.decoding(sampling.max_tokens, sampling.stop, cooling * sampling.temperature)
        shaper = Shaper(self.reward, sampling.max_tokens, problems, functions, self.reward_model, engines.reward_scores)
        means = pl.col("tokens") / pl.col("samples")
        lengths = dict(read_difficulty(self.profile).select("problem_id", means).rows()) if self.profile else {}

        def problem(problem_id: str) -> Problem:
            return replace(problems.problem(problem_id), expected_tokens=lengths.get(problem_id, 0))

        environment = grading.environment(sampling.stop)
        earlier = self.answers.held if self.answers else EarlierAnswers()
        teaching = self.teacher.teaching if self.teacher else None
        return Collector(problem, environment, engines.queue, decoding, self.seed, shaper, earlier, teaching)

    def cost(self, step: Step, devices: int) -> Cost:
        critic, teacher = self.critic.shape if self.critic else None, self.teacher.model.shape if self.teacher else None
        return step_cost(step, self.start.model.shape, devices, PAPER_TRAINING, critic, teacher)

    def done(self, record: StepLog) -> tuple[int, int]:
        return int(record.source.get("position", 0)) - len(record.source.get("pending", ())), len(self.rows.frame)

    def progress(self, record: StepLog, limits: Limits | None = None) -> float:
        return (limits or self.pace or Limits()).progress(record.steps, record.step, *self.done(record))

    def show(self, record: StepLog, step: Step, log: Log) -> None:
        if len(self.problems.parts) > 1:
            record.add_sources(step, self.problems.sources)
        if self.drawing.strategy.keeps_table:
            record.add_grades(step)
        log.trackers.steps(record.steps)
        row, (done, rows) = record.steps[-1], self.done(record)
        reward = "-" if row["reward"] is None else f"{row['reward']:.2f}"
        note = f"step {row['step']}: reward {reward}, mixed {row['mixed_groups']:.0%}, {step.elapsed:.1f} s"
        rewards = [*self._earlier_rewards, *(own["reward"] for own in record.steps if own["reward"] is not None)]
        percent = int(100 * self.progress(record, self.limits))
        so_far = f"mean reward so far {fmean(rewards):.2f}" if rewards else ""
        log.progress(rows if percent == 100 else done, rows, f"{note}; {percent}% of training, {so_far}")
        log.events.progress(TRAINING, percent, 100, f"step {row['step']}, reward {reward}")
        is_time = record.step == len(record.steps) == _PATIENT_STEPS
        if is_time and (why := why_no_signal(pl.DataFrame(record.steps), self.train, self.reward)):
            log.say(f"No group of the first {_PATIENT_STEPS} steps had a learning signal: {why}")

    def notes(self, artifact: Artifact, name: str) -> Iterator[str]:
        if reason := self.reason_at(artifact):
            yield f"{reason} ended training after step {artifact.facts['last_step']}."

    @cached_property
    def _earlier_rewards(self) -> list[float]:
        return [reward for phase in self.earlier for reward in phase.table(STEPS)["reward"].drop_nulls()]

    def _inherited_state(self) -> dict[str, Any]:
        """A run that continues another may have another strategy."""
        if not (self.parent and (made := self.parent.made)):
            return {}
        theirs, ours = made.artifact.manifest.settings.get("drawing", {}), self.described["drawing"]
        is_alike = all(theirs.get(name) == ours.get(name) for name in ("strategy", "users"))
        return StepLog.read(made.path).source | {"position": 0} if is_alike else {}

    def _source(self, state: dict[str, Any]) -> FixedPlan:
        drawing = self.drawing
        own = drawing.arguments | {"seed": self.seed, "has_critic": self.train.objective == "ppo"}
        if drawing.users:
            own |= {"users_class": drawing.users.load(), "least_size": self.least_size}
        source: type[FixedPlan] = drawing.strategy.source_class
        return source.of(self.rows.frame.to_dict(as_series=False), self.train.batch_prompts, **own, **state)


def _but_pending(state: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in state.items() if name != "pending"}
