"""How many tokens a pass gives with drafts, which replaying finished answers tells."""

from collections.abc import Iterable
from typing import NamedTuple

from sgpo_core.rollout.drafts import passes_to_draw

Gains = tuple[float, ...]
"""The tokens of an answer for each pass, with drafts of 0, 1, 2 and more tokens."""

_LENGTHS = range(9)


class DraftGains(NamedTuple):
    alone: Gains
    """At a problem's first visit, where an answer has only its own text to draft from."""
    known: Gains

    @classmethod
    def replayed(cls, answers: Iterable[tuple[str, str]]) -> "DraftGains":
        """Each answer comes with the others to its problem."""
        pairs = list(answers)
        return cls(slowest_gains((answer, "") for answer, _ in pairs), slowest_gains(pairs))

    def among(self, known_share: float) -> Gains:
        """Of a batch in which this share of the problems has earlier answers."""
        pairs = zip(self.alone, self.known, strict=True)
        return tuple(1 / ((1 - known_share) / alone + known_share / known) for alone, known in pairs)


def slowest_gains(answers: Iterable[tuple[str, str]]) -> Gains:
    """Over the quarter of the answers that take the most passes, since a batch waits for those."""
    by_length = zip(*(passes_to_draw(answer, earlier, _LENGTHS) for answer, earlier in answers), strict=True)
    slowest = [sum(sorted(passes)[-len(passes) // 4 :]) for passes in by_length]
    return tuple(slowest[0] / passes for passes in slowest)
