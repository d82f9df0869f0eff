"""What a report knows of a finished run."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl

from sgpo_core.report.tables import Table


@dataclass(frozen=True)
class Completion:
    policy: str
    text: str
    verdict: str
    successes: int
    """Of all this policy's samples on the problem."""
    samples: int


@dataclass(frozen=True)
class Example:
    benchmark: str
    problem: str
    answer: str
    why: str
    completions: list[Completion]


@dataclass(frozen=True)
class RunRecord:
    model: str
    strategy: str
    seed: int
    settings: dict[str, Any]
    """By dotted key: those that the stages read."""
    result: dict[str, Any]
    """The `--json` object."""
    steps: pl.DataFrame
    """Every phase's steps, with the phase's name and the FLOPs `spent_paper` and `spent_executed` so far."""
    curve: list[dict[str, Any]]
    """Each evaluated step's `avg` over the benchmarks, its `scores` on each, and the `flops` spent by then."""
    examples: list[Example]
    estimate: Sequence[Table] = ()

    @property
    def profiling(self) -> dict[str, int]:
        """The FLOPs spent before the first step."""
        first = self.steps.head(1).to_dicts()
        return {
            name: sum(int(row[f"spent_{name}"] - row[f"flops_{name}"]) for row in first)
            for name in self.result["flops"]
        }
