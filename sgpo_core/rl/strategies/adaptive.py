"""The batch source that needs no profile: it learns each problem's difficulty from the rollouts that it trains on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from sgpo_core.config.strategies import smallest_group
from sgpo_core.rl.strategies.sources import Draw, FixedPlan, draws_of
from sgpo_core.training.groups import Group


@dataclass
class AdaptiveSampling(FixedPlan):
    """A row's size is the most that its problem may draw in one visit."""

    seen: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """Successes and samples on each problem's last visit."""
    _groups: dict[str, Group] = field(default_factory=dict)
    _top_ups: list[Draw] = field(default_factory=list)

    def next(self) -> list[Draw]:
        return draws_of((row.problem_id, self._sizes_of(row.problem_id)[0]) for row in super().next())

    def top_ups(self) -> list[Draw]:
        return self._top_ups

    def observe(self, groups: list[Group]) -> list[Group] | None:
        self._top_ups = []
        for part in groups:
            earlier = self._groups.get(part.problem_id)
            self._groups[part.problem_id] = earlier.joined(part) if earlier else part
        for group in self._groups.values():
            drawn, most = len(group.rollouts), self._sizes_of(group.problem_id)[1]
            if drawn < most and not any(group.successes):
                self._top_ups.append(Draw(group.problem_id, min(drawn, most - drawn), drawn))
        if self._top_ups:
            return None
        batch, self._groups = list(self._groups.values()), {}
        visits = {group.problem_id: (sum(group.successes), len(group.judged().rollouts)) for group in batch}
        self.seen = {**self.seen, **visits}
        # A critic's baseline owes nothing to the group, and it must see the true share of successes.
        return batch if self.has_critic else [self.to_train_on(group) for group in batch]

    @property
    def state(self) -> dict[str, Any]:
        return super().state | {"seen": self.seen}

    def sizes(self, last_visit: Sequence[int] | None, most: int) -> tuple[int, int]:
        """The first draw, and how far it may be topped up."""
        least = smallest_group(most)
        successes, samples = last_visit or (1, 1)
        if not successes:
            # A problem that a full group failed gets a small try, and a full one the time after.
            return least, least if samples >= most else most
        # Easy problems stay in, since training without them loses accuracy on them.
        return min(most, max(least, samples // successes)), most

    def to_train_on(self, group: Group) -> Group:
        """As many right as wrong rollouts.

        Stopping at a success overstates the pass rate, and with it every baseline. But the right rollouts are still
        fair draws from the right answers, and the wrong from the wrong, so equal counts undo the stopping rule.
        """
        judged = group.judged()
        if not judged.mixed:
            return group
        right, wrong = ([i for i, own in enumerate(judged.successes) if own == verdict] for verdict in (True, False))
        return judged.only([index for pair in zip(right, wrong, strict=False) for index in pair])

    def _sizes_of(self, problem_id: str) -> tuple[int, int]:
        return self.sizes(self.seen.get(problem_id), self._most[problem_id])

    @cached_property
    def _most(self) -> dict[str, int]:
        return dict(self.rows)
