"""Supervised fine-tuning on the one loop: each given answer is a trajectory that succeeded."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import polars as pl

from sgpo_core.config.supervised import SupervisedSettings
from sgpo_core.cost.ledger import PAPER_UPDATE, Cost
from sgpo_core.curriculum.plan import shuffled
from sgpo_core.rewards.grade import Grade, Verdict
from sgpo_core.rl.schedule import Schedule
from sgpo_core.rl.step import Step, Steps
from sgpo_core.rl.strategies.sources import FixedPlan
from sgpo_core.rl.trajectory import Problem, Trajectory, group_of
from sgpo_core.rollout.sampler import Rollout
from sgpo_core.stages.pairs import PAIRS, PairsStage
from sgpo_core.stages.stage import Outcome, Stage
from sgpo_core.stages.states import States
from sgpo_core.stages.step_log import StepLog, step_cost
from sgpo_core.stages.training import TrainingStage
from sgpo_core.training.options import UpdateOptions


@dataclass(frozen=True, eq=False, kw_only=True)
class SupervisedStage(TrainingStage):
    pairs: Outcome[PairsStage]
    sft: SupervisedSettings
    stop: tuple[str, ...]
    needs: tuple[str, ...] = ("weights",)

    @property
    def after(self) -> Sequence[Outcome[Stage]]:
        return [self.pairs, *self.start.after]

    def settings(self) -> dict[str, Any]:
        own = self.sft.model_dump(exclude={"before", "after"}, exclude_none=True)
        return {"seed": self.seed, "sft": own, "stop": sorted(self.stop), **self.numerics}

    def inputs(self) -> dict[str, Any]:
        return {"parent": self.start.key, "pairs": self.pairs.facts["pairs"]}

    def options(self) -> UpdateOptions:
        sft = self.sft
        return UpdateOptions(sft.lr, 0, self.start.folder(), self.seed, objective="rft", lora_rank=sft.lora_rank)

    def steps(self, state: dict[str, Any], numbers: range) -> Steps:
        sft, pairs = self.sft, pl.read_parquet(self.pairs.artifact.path / PAIRS, glob=False)
        places = pairs.select(pl.int_range(pl.len()).cast(pl.String))
        rows = [(place, 1) for epoch in range(sft.epochs) for place in shuffled(places, self.seed, epoch).to_series()]

        def given(source: FixedPlan) -> Generator[Step, None, None]:
            for number, draws in zip(numbers, iter(source.next, []), strict=False):
                groups = [[self._trajectory(pairs.row(int(d.problem_id), named=True), number - 1)] for d in draws]
                yield Step(number, groups, [*map(group_of, groups)], source_state=source.state)

        return Steps(given(FixedPlan(rows, sft.batch_pairs, **state)))

    def schedule(self) -> Schedule:
        return Schedule(sync_last_only=True)

    def cost(self, step: Step) -> Cost:
        return step_cost(step, self.start.model.shape, None, self.workspace.workers.reserve().ranks, PAPER_UPDATE)

    def show(self, log: StepLog) -> None:
        row = log.steps[-1]
        note = f"step {row['step']}: loss {row['loss']:.3f}, {row['seconds']:.1f} s"
        rows = self.sft.epochs * self.pairs.facts["problems"]
        self.workspace.events.progress(self.name, log.source["position"], rows, note)

    @cached_property
    def states(self) -> States:
        return States(self.workspace, self.manifest, self.start.model, self.stop, bool(self.sft.lora_rank))

    def evict_unneeded(self) -> None:
        """Whatever follows starts a new optimizer."""
        self.states.evict("optimizer")

    def _trajectory(self, pair: dict[str, Any], version: int) -> Trajectory:
        tokens = pair["answer_ids"]
        text = self.start.model.tokenizer.decode(tokens[:-1], clean_up_tokenization_spaces=False)
        answer = Rollout(0, 0, tokens, [], True, [version] * len(tokens))
        problem = Problem(pair["problem_id"], pair["prompt_ids"])
        return Trajectory(problem).with_turn(answer, text).with_grade(Grade(Verdict.RIGHT, None))
