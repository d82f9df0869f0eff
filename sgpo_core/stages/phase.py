"""A phase of reinforcement learning as a stage: its key, and the parts that it gives the loop."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from math import ceil, inf
from pathlib import Path
from pkgutil import resolve_name
from statistics import fmean
from typing import Any

import polars as pl

from sgpo_core.config.reward import AddedFunction, RewardSettings
from sgpo_core.config.settings import SamplingSettings
from sgpo_core.config.strategies import Strategy
from sgpo_core.config.train import TrainSettings
from sgpo_core.cost.ledger import PAPER_SAMPLING, PAPER_TRAINING, Cost
from sgpo_core.rewards.verifier import FIRST_RULES, Verifier
from sgpo_core.rl.environment import Replay
from sgpo_core.rl.sampled_steps import Collector, SampledSteps
from sgpo_core.rl.schedule import Schedule
from sgpo_core.rl.step import Step, Steps
from sgpo_core.rl.strategies.sources import FixedPlan
from sgpo_core.rl.trajectory import Problem
from sgpo_core.stages.added_functions import AddedFunctions
from sgpo_core.stages.budget import Budget
from sgpo_core.stages.environments import environment_for
from sgpo_core.stages.grading import Grading
from sgpo_core.stages.model_source import ModelSource
from sgpo_core.stages.no_signal import why_no_signal
from sgpo_core.stages.plan import Planning, read_plan
from sgpo_core.stages.samples import SamplesStage
from sgpo_core.stages.shaping import Shaper
from sgpo_core.stages.stage import NotMadeYet, Outcome, Stage
from sgpo_core.stages.states import States
from sgpo_core.stages.step_log import STEPS, StepLog, step_cost
from sgpo_core.stages.subset import Problems
from sgpo_core.stages.training import TrainingStage
from sgpo_core.stages.users_strategy import UsersStrategy
from sgpo_core.stages.workspace import TRAINING
from sgpo_core.store.artifact import Artifact
from sgpo_core.store.digests import table_digest
from sgpo_core.training.options import UpdateOptions

_LATER_SETTINGS = ("max_staleness", "continuous", "lr_schedule", "min_lr_ratio", "mini_batches")
_PATIENT_STEPS = 10


@dataclass(frozen=True, eq=False, kw_only=True)
class PhaseStage(TrainingStage):
    problems: Problems
    plan: Outcome[Planning]
    planned: pl.DataFrame | None
    """problem_id and group_size, in order. A dry run has none while there is no plan."""
    strategy: Strategy
    strategy_settings: dict[str, Any]
    train: TrainSettings
    sampling: SamplingSettings
    reward: RewardSettings
    functions: dict[AddedFunction, Verifier]
    critic: ModelSource | None
    reward_model: ModelSource | None
    span: tuple[float, float]
    """The shares of the run's planned problems at which it begins and ends."""
    budget: Budget
    users: UsersStrategy | None
    stored: Outcome[SamplesStage] | None = None
    """The profile's samples, if it trains on those and draws none."""
    score_step: Callable[[TrainingStage, int], float] | None = None
    """Gives the mean held-out score of the step that was just taken."""
    keeps_rollouts = True

    @property
    def rows(self) -> pl.DataFrame:
        if self.planned is None:
            raise NotMadeYet
        return self.planned

    @property
    def after(self) -> Sequence[Outcome[Stage]]:
        before = [self.parent] if self.parent else [self.stored] if self.stored else self.start.after
        return [self.plan, *before] if self.plan.found else []

    @cached_property
    def most_steps(self) -> int:
        """Of the whole run, by this phase's end. A strategy that resamples takes fewer."""
        before = self.parent.stage if self.parent else None
        return ceil(len(self.rows) / self.train.batch_prompts) + (
            before.most_steps if isinstance(before, PhaseStage) else 0
        )

    @property
    def meets_limit(self) -> bool:
        """Whether train.max_steps is sure to end training in this phase."""
        fewer = self.strategy.resamples or self.strategy.skips
        return bool(self.max_steps and not fewer and self.most_steps >= self.max_steps)

    def settings(self) -> dict[str, Any]:
        # The first release's keys lack these, so they are left out at their defaults.
        unread = {"critic", *_LATER_SETTINGS} - set(self.train.changed(*_LATER_SETTINGS))
        decays = self.train.lr_schedule != "constant"
        if (self.max_steps or 0) >= self.most_steps and not decays:
            unread.add("max_steps")
        plan = self.strategy_settings if self.strategy.name_in_key else self._source_arguments()
        stopping, verifiers = self.budget.early_stopping, self.problems.verifiers(rules=FIRST_RULES)
        added = [[own.label, own.weight, list(own.sources), code.identity()] for own, code in self.functions.items()]
        return {
            "seed": self.seed,
            "train": self.train.model_dump(exclude_none=True, exclude=unread),
            # New rules grade stored samples again, but throw no training away. The record says which rules paid.
            "reward": verifiers | self.reward.shaping() | ({"functions": added} if added else {}),
            "sampling": self.sampling.model_dump(mode="json"),
            **({"plan": plan} if plan else {}),
            **({"span": list(self.span)} if decays else {}),
            **({"eval": stopping.identity(verifiers)} if stopping else {}),
            **self.problems.environment(),
            **self.numerics,
        }

    def inputs(self) -> dict[str, Any]:
        rows = self.rows.join(self.problems.frame, on="problem_id", maintain_order="left")
        others = {"critic": self.critic, "reward_model": self.reward_model}
        return {
            "parent": self.parent.stage.key if self.parent else self.start.key,
            "rows": table_digest(rows, "prompt_key", "group_size"),
            "golds": self.problems.golds_digest(rows),
            **({"columns": table_digest(rows, "record", "source")} if self.functions else {}),
            **({"samples": self.stored.stage.key} if self.stored else {}),
            **self.budget.inputs(),
            **{role: model.identity for role, model in others.items() if model},
        }

    def steps(self, state: dict[str, Any], numbers: range) -> Steps:
        own = {name: value for name, value in state.items() if name != "pending"}
        source = self._source(own)
        return SampledSteps(source, self.collector(source), numbers, state.get("pending", ()))

    def collector(self, source: FixedPlan | None = None) -> Collector:
        """It may be called from another thread, where nothing may start engines or graders."""
        model, sampling, engines = self.start.model, self.sampling, self.workspace.running_workers().engines
        grading = Grading(self.workspace, self.problems)
        environment = (
            Replay(self.stored.stage.trajectories(), grading.submit)
            if self.stored
            else environment_for(grading, sampling.stop, self.problems)
        )
        temperature = source.temperature(sampling.temperature) if source else sampling.temperature
        decoding = model.decoding(sampling.max_tokens, sampling.stop, temperature)
        functions = AddedFunctions(self.workspace, self.functions)
        shaper = Shaper(
            self.reward, sampling.max_tokens, self.problems, functions, self.reward_model, engines.reward_scores
        )
        lengths = self.plan.stage.answer_lengths()

        def problem(problem_id: str) -> Problem:
            return replace(self.problems.problem(problem_id), expected_tokens=lengths.get(problem_id, 0))

        return Collector(problem, environment, engines.queue, decoding, self.seed, shaper)

    def options(self) -> UpdateOptions:
        """Also fetches the weights that the learner loads."""
        own = self.train.model_dump(include={field.name for field in fields(UpdateOptions)})
        own |= {"start": self.start.folder(), "critic": self.critic and self.critic.with_weights()}
        return UpdateOptions(**own, seed=self.seed, **self.sampling.model_dump(include={"max_tokens", "temperature"}))

    def schedule(self) -> Schedule:
        if self.stored:
            return Schedule(replays=True)
        staleness = self.train.max_staleness
        return Schedule(staleness, self.train.continuous, bool(staleness) and self.workspace.workers.reserve().separate)

    def cost(self, step: Step) -> Cost:
        critic, devices = self.critic.shape if self.critic else None, self.workspace.workers.reserve().ranks
        paper = PAPER_TRAINING - (PAPER_SAMPLING if self.stored else 0)
        return step_cost(step, self.start.model.shape, critic, devices, paper)

    def show(self, log: StepLog) -> None:
        row = log.steps[-1]
        reward = "-" if row["reward"] is None else f"{row['reward']:.2f}"
        note = f"step {row['step']}: reward {reward}, mixed {row['mixed_groups']:.0%}, {row['seconds']:.1f} s"
        done = len(self.rows) if log.step == self.max_steps or self.reason_to_stop(log) else _rows_done(log)
        rewards = [*self._earlier_rewards, *(own["reward"] for own in log.steps if own["reward"] is not None)]
        percent, so_far = int(100 * self.progress(log)), f"mean reward so far {fmean(rewards):.2f}" if rewards else ""
        self.workspace.events.progress(self.name, done, len(self.rows), f"{note}; {percent}% of training, {so_far}")
        self.workspace.events.progress(TRAINING, percent, 100, f"step {row['step']} in {self.name}, {so_far}")
        is_time = log.step == len(log.steps) == _PATIENT_STEPS
        if is_time and (why := why_no_signal(pl.DataFrame(log.steps), self.train, self.reward)):
            self.workspace.events.say(f"No group of the first {_PATIENT_STEPS} steps had a learning signal: {why}")

    def progress(self, log: StepLog) -> float:
        first, last = self.span
        planned = first + (last - first) * _rows_done(log) / len(self.rows)
        return min(
            1.0, max(planned, log.step / (self.max_steps or inf), *self.budget.shares(self._as_recorded(log)).values())
        )

    def reason_to_stop(self, log: StepLog) -> str | None:
        return self.budget.reason_to_stop(self._as_recorded(log))

    def record(self, log: StepLog, step: Step, samples: Sequence[Outcome[SamplesStage]]) -> None:
        if len(self.problems.parts) > 1:
            log.add_sources(step, self.problems.sources)
        if self.strategy.profiles_as_it_trains:
            log.add_grades(step)
        self.workspace.trackers.steps(log.steps)
        if samples and self.score_step:
            self.budget.note_score(log, self.score_step(self, step.number))

    def build(self, folder: Path) -> dict[str, Any]:
        self.budget.require_room()
        return super().build(folder) | {"rules": self._rules, "overlapped": self.schedule().overlap}

    def notes(self, artifact: Artifact) -> Iterator[str]:
        if reason := artifact.facts.get("stopped_by"):
            yield f"{reason} ended training after step {artifact.facts['last_step']}."
        if artifact.facts.get("rules", FIRST_RULES) != self._rules:
            yield f"{self.name} was trained under earlier rules of the verifier. Another seed or store trains it anew."
        # Keys cannot depend on the hardware, so this is the one choice of schedule that they lack.
        overlapped, asked = artifact.facts.get("overlapped"), self.workspace.asked_for_samplers
        stale = self.train.max_staleness and not self.stored
        if stale and not self.train.continuous and {overlapped, asked} == {True, False}:
            how = "on samplers of their own" if overlapped else "in blocks, on shared devices"
            yield f"{self.name} is cached from a run that sampled {how}. Another store trains it as you asked."

    @cached_property
    def states(self) -> States:
        return States(self.workspace, self.manifest, self.start.model, self.sampling.stop, bool(self.train.lora_rank))

    def evict_unneeded(self) -> None:
        """Once a later state is stored, nothing in this run needs the parent's."""
        if self.parent:
            self.parent.stage.states.evict("optimizer", *([] if self.parent.stage.ends_epoch else ["weights"]))

    @property
    def _rules(self) -> int:
        return max(stage.verifier.rules for stage in self.problems.sources.values())

    @cached_property
    def _earlier_rewards(self) -> list[float]:
        logs = (pl.read_parquet(phase.artifact.path / STEPS, glob=False) for phase in self.budget.phases)
        return [reward for steps in logs for reward in steps["reward"].drop_nulls()]

    @cached_property
    def _recorded(self) -> StepLog | None:
        record = self.workspace.find(self.kind, self.key)
        return StepLog.read(record.path) if record else None

    def _as_recorded(self, log: StepLog) -> StepLog:
        """A phase that runs again must end where its record does, however long its steps take now."""
        return StepLog(steps=self._recorded.steps[: len(log.steps)]) if self._recorded else log

    def _source_arguments(self) -> dict[str, Any]:
        return {name: self.strategy_settings[name] for name in self.strategy.arguments}

    def _source(self, state: dict[str, Any]) -> FixedPlan:
        if not state and self.parent:
            state = StepLog.read(self.parent.artifact.path).source | {"position": 0}
        own = self._source_arguments() | {"seed": self.seed}
        if self.users:
            own |= {"users_class": self.users.load(), "least_size": self.train.least_group_size}
        source: type[FixedPlan] = resolve_name(f"sgpo_core.rl.strategies.{self.strategy.source}")
        rows: list[Any] = self.rows.rows()
        return source(rows, self.train.batch_prompts, has_critic=self.train.objective == "ppo", **own, **state)


def _rows_done(log: StepLog) -> int:
    return int(log.source.get("position", 0)) - len(log.source.get("pending", ()))


def phases_of(plan: Outcome[Planning], epoch: int) -> dict[str, pl.DataFrame | None]:
    """Their rows, by their names."""
    if plan.found is None:
        return {"train": None}
    parts = read_plan(plan).filter(epoch=epoch).partition_by("phase")
    names = [f"g{rows['group_size'][0]}" if rows["group_size"].n_unique() == 1 else "mixed" for rows in parts]
    phases: dict[str, pl.DataFrame | None] = {}
    for name, rows in zip(names, parts, strict=True):
        part = f"-part{rows['phase'][0]}" if names.count(name) > 1 else ""
        phases[f"train-epoch{epoch}-{name}{part}"] = rows.select("problem_id", "group_size")
    return phases
