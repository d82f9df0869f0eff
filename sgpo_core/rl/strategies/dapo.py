"""DAPO's batch source."""

from dataclasses import dataclass, field

from sgpo_core.rl.strategies.sources import FixedPlan
from sgpo_core.training.groups import Group


@dataclass
class DynamicSampling(FixedPlan):
    """Drops groups that are all right or all wrong, and samples on until the batch is full."""

    max_rounds: int = field(kw_only=True)
    _rounds: int = 0
    _mixed: list[Group] = field(default_factory=list)

    def observe(self, groups: list[Group]) -> list[Group] | None:
        self._mixed += [group for group in groups if group.mixed]
        self._rounds += 1
        if len(self._mixed) < self.batch_prompts and self._rounds < self.max_rounds and groups:
            return None
        batch, self._mixed, self._rounds = self._mixed[: self.batch_prompts], [], 0
        return batch
