"""Supervised fine-tuning on the one loop: each given answer is a trajectory that succeeded."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Annotated, Any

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
from sgpo_core.stages.keys import KeyedBy, but_for
from sgpo_core.stages.log import Log
from sgpo_core.stages.made import Made
from sgpo_core.stages.pairs import PAIRS
from sgpo_core.stages.step_log import StepLog, step_cost
from sgpo_core.stages.training import TrainingStage
from sgpo_core.stages.workers import Workers
from sgpo_core.training.options import UpdateOptions


@dataclass(frozen=True, eq=False, kw_only=True)
class SupervisedStage(TrainingStage):
    pairs: Annotated[Made, KeyedBy(lambda pairs: pairs.facts["pairs"])]
    sft: Annotated[SupervisedSettings, KeyedBy(lambda sft: but_for(sft, "before", "after"))]

    @property
    def lora(self) -> bool:
        return bool(self.sft.lora_rank)

    @property
    def schedule(self) -> Schedule:
        return Schedule(sync_last_only=True)

    def parts_at(self, is_end: bool) -> tuple[str, ...]:
        """Whatever follows it starts a new optimizer."""
        return () if is_end else self.parts

    def options(self, start: str) -> UpdateOptions:
        return UpdateOptions(self.sft.lr, 0, start, self.seed, objective="rft", lora_rank=self.sft.lora_rank)

    def steps(self, state: dict[str, Any], numbers: range, workers: Workers) -> Steps:
        sft, pairs = self.sft, self.pairs.table(PAIRS)
        places = pairs.select(pl.int_range(pl.len()).cast(pl.String))
        rows = [(place, 1) for epoch in range(sft.epochs) for place in shuffled(places, self.seed, epoch).to_series()]

        def given(source: FixedPlan) -> Generator[Step, None, None]:
            for number, draws in zip(numbers, iter(source.next, []), strict=False):
                groups = [[self._trajectory(pairs.row(int(d.problem_id), named=True), number - 1)] for d in draws]
                yield Step(number, groups, [*map(group_of, groups)], source_state=source.state)

        return Steps(given(FixedPlan(rows, sft.batch_pairs, **state)))

    def cost(self, step: Step, devices: int) -> Cost:
        return step_cost(step, self.start.model.shape, devices, PAPER_UPDATE)

    def done(self, record: StepLog) -> tuple[int, int]:
        return record.source["position"], self.sft.epochs * self.pairs.facts["problems"]

    def show(self, record: StepLog, step: Step, log: Log) -> None:
        log.progress(
            *self.done(record), f"step {step.number}: loss {record.steps[-1]['loss']:.3f}, {step.elapsed:.1f} s"
        )

    def _trajectory(self, pair: dict[str, Any], version: int) -> Trajectory:
        tokens = pair["answer_ids"]
        text = self.start.model.tokenizer.decode(tokens[:-1], clean_up_tokenization_spaces=False)
        answer = Rollout(0, 0, tokens, [], True, [version] * len(tokens))
        problem = Problem(pair["problem_id"], pair["prompt_ids"])
        return Trajectory(problem).with_turn(answer, text).with_grade(Grade(Verdict.RIGHT, None))
