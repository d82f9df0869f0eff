"""The batch source of `frugal`: it imitates the likeliest right answer of each mixed group."""

from sgpo_core.rl.strategies.sources import FixedPlan
from sgpo_core.training.groups import Group


class LikeliestRight(FixedPlan):
    """An answer that is right by luck has made mistakes on the way, and those make it unlikely."""

    def observe(self, groups: list[Group]) -> list[Group]:
        # Imitating a group that is all right costs an update, and hardens whatever shortcut got it right.
        return [group.likeliest(group.successes) for group in groups if group.mixed]
