"""The batch source of `frugal`: it imitates the likeliest right answer of each mixed group."""

from dataclasses import dataclass, field, replace
from math import fsum

from sgpo_core.rl.strategies.sources import FixedPlan
from sgpo_core.training.groups import Group


@dataclass
class LikeliestRight(FixedPlan):
    """An answer that is right by luck has made mistakes on the way, and those make it unlikely."""

    cooling: float = field(kw_only=True)

    def temperature(self, of_the_policy: float) -> float:
        return self.cooling * of_the_policy

    def observe(self, groups: list[Group]) -> list[Group]:
        # Imitating a group that is all right costs an update, and hardens whatever shortcut got it right.
        return [self.to_train_on(group) for group in groups if group.mixed]

    def to_train_on(self, group: Group) -> Group:
        right = (index for index, success in enumerate(group.successes) if success)
        best = group.only([max(right, key=lambda index: fsum(group.rollouts[index].logprobs))])
        # It was chosen rather than drawn, so no importance weight applies.
        return replace(best, rollouts=[replace(best.rollouts[0], logprobs=())])
