"""What the stages of a run cost."""

from collections.abc import Iterable
from dataclasses import astuple, dataclass
from typing import Any

# The paper's FLOPs per parameter and generated token.
PAPER_SAMPLING, PAPER_TRAINING, PAPER_UPDATE = 2, 12, 6
MEASURES = ("paper", "executed")
"""The fields of a cost that count FLOPs."""


@dataclass(frozen=True)
class Cost:
    paper: int = 0
    """FLOPs by the paper's formula."""
    executed: int = 0
    """FLOPs of the matrix products that were really computed."""
    rollouts: int = 0
    tokens: int = 0
    """Generated."""
    device_seconds: float = 0.0
    rejected: int = 0
    """The executed FLOPs that went to rejected drafts."""

    @classmethod
    def of_step(cls, row: dict[str, Any]) -> "Cost":
        """From its row in the step log."""
        paper, executed, rejected = (int(row.get(f"flops_{name}") or 0) for name in (*MEASURES, "rejected"))
        return cls(paper, executed, row["rollouts"], row["tokens"], row["device_seconds"], rejected)

    def __add__(self, other: "Cost") -> "Cost":
        sums: list[Any] = [mine + theirs for mine, theirs in zip(astuple(self), astuple(other), strict=True)]
        return Cost(*sums)


def total(costs: Iterable[Cost]) -> Cost:
    return sum(costs, Cost())
