"""The newest answers to each problem, from which the sampler drafts further ones."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from sgpo_core.rollout.drafts import newest, spelled

_MOST_TOKENS = 2**28
"""Of four bytes each."""


@dataclass
class EarlierAnswers:
    room: int = 0
    """The tokens that are kept for each problem."""
    by_problem: dict[str, str] = field(default_factory=dict)

    @classmethod
    def shared_by(cls, problems: int) -> "EarlierAnswers":
        """In equal shares. To evict whole problems instead would lose each just before its turn in the next epoch."""
        return cls(_MOST_TOKENS // problems)

    def of(self, problem_id: str) -> str:
        return self.by_problem.get(problem_id, "")

    def add(self, problem_id: str, tokens: Sequence[int]) -> None:
        if self.room:
            self.by_problem[problem_id] = newest(self.of(problem_id) + spelled(tokens))[-self.room :]
