"""Supervised fine-tuning on the one loop: each given answer is a rollout that succeeded."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import ceil
from typing import Any

import polars as pl

from sgpo_core.cost.ledger import PAPER_UPDATE
from sgpo_core.curriculum.plan import shuffled
from sgpo_core.pipeline.pairs import PAIRS
from sgpo_core.pipeline.phase_training import Course
from sgpo_core.pipeline.run import Run
from sgpo_core.pipeline.samples import Policy
from sgpo_core.pipeline.stage import Outcome
from sgpo_core.pipeline.training_stage import TrainingStage
from sgpo_core.rl.loop import Trainer
from sgpo_core.rl.step import Step
from sgpo_core.rl.strategies.sources import Draw, FixedPlan
from sgpo_core.rollout.sampler import Rollout
from sgpo_core.training.groups import Group, Update
from sgpo_core.training.options import UpdateOptions


@dataclass(frozen=True)
class _SyncingLast:
    """Nothing is sampled on the way, so the sampler needs only the last weights."""

    trainer: Trainer
    last: int

    def update(self, groups: Sequence[Group], step: int) -> Update:
        return self.trainer.update(groups, step)

    def sync(self, version: int) -> None:
        if version == self.last:
            self.trainer.sync(version)


class SupervisedStage(TrainingStage):
    def __init__(self, run: Run, name: str, pairs: Outcome, start: Policy) -> None:
        super().__init__(run, name, [pairs, *start.after], start)
        self._pairs, self.needs = pairs, ("weights",)

    def settings(self) -> dict[str, Any]:
        settings = self.run.settings
        own = settings.sft.model_dump(exclude={"before", "after"}, exclude_none=True)
        return {"seed": settings.seed, "sft": own, "stop": sorted(settings.sampling.stop)}

    def inputs(self) -> dict[str, Any]:
        return {"parent": self.start.key(), "pairs": self._pairs.facts["pairs"]}

    def options(self) -> UpdateOptions:
        sft, seed = self.run.settings.sft, self.run.settings.seed
        return UpdateOptions(sft.lr, 0, self.start.folder(), seed, objective="rft", lora_rank=sft.lora_rank)

    def course(self, source_state: dict[str, Any]) -> Course:
        sft, seed = self.run.settings.sft, self.run.settings.seed
        pairs = pl.read_parquet(self._pairs.artifact.path / PAIRS, glob=False)
        places = pairs.select(pl.int_range(pl.len()).cast(pl.String))
        rows = [(place, 1) for epoch in range(sft.epochs) for place in shuffled(places, seed, epoch).to_series()]
        trainer = _SyncingLast(self.run.engines(), ceil(len(rows) / sft.batch_pairs))
        source = FixedPlan(rows, sft.batch_pairs, **source_state)
        return Course(source, _given(pairs), trainer, len(rows), PAPER_UPDATE)

    def note(self, row: dict[str, Any]) -> str:
        return f"step {row['step']}: loss {row['loss']:.3f}, {row['seconds']:.1f} s"

    def evict_unneeded(self) -> None:
        """Whatever follows starts a new optimizer."""
        if self.run.settings.checkpoints.keep != "all":
            self.states.evict("optimizer")


def _given(pairs: pl.DataFrame) -> Callable[[list[Draw], Step], list[Group]]:
    def group(pair: dict[str, Any], version: int) -> Group:
        answer = Rollout(0, 0, pair["answer_ids"], [], True, version)
        return Group(pair["problem_id"], pair["prompt_ids"], [answer], [1.0], [True])

    return lambda draws, step: [group(pairs.row(int(draw.problem_id), named=True), step.number - 1) for draw in draws]
