"""Which rollouts a teacher scores. It is the same for every strategy."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from sgpo_core.cost.work import Work
from sgpo_core.training.groups import Group


@dataclass(frozen=True)
class Teaching:
    everywhere: bool
    """Otherwise only where no rollout succeeded, so that rewards rule wherever they can."""
    vocabulary: int
    """The teacher's. A policy with more padding in its embeddings can draw a token beyond it."""
    scored: Callable[[list[Group]], tuple[list[Group], Work]] = lambda batch: (batch, Work())
    """Asks a teacher that the learner does not hold."""

    def marked(self, group: Group) -> Group:
        if any(group.successes) and not self.everywhere:
            return group
        known = (bool(own.tokens) and max(own.tokens) < self.vocabulary for own in group.rollouts)
        return replace(group, rollouts=[replace(own, taught=next(known)) for own in group.rollouts])


def lessons_beside(batch: list[Group], sampled: list[Group]) -> list[Group]:
    """The taught rollouts that a strategy left out of its batch. Their rewards stay out of it."""
    kept = {id(rollout) for group in batch for rollout in group.rollouts}
    lessons = []
    for group in sampled:
        if places := [place for place, own in enumerate(group.rollouts) if own.taught and id(own) not in kept]:
            lessons.append(replace(group.only(places), unjudged=frozenset(range(len(places)))))
    return lessons
