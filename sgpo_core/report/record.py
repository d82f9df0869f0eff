"""What a report knows of a finished run."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl

from sgpo_core.report.tables import Table

CURVES = {
    "reward": "Reward",
    "entropy": "Entropy",
    "length": "Tokens per answer",
    "mixed_groups": "Share of mixed groups",
    "grad_norm": "Gradient norm",
    "cut_offs": "Share cut off",
}
"""The columns of the step log that tell how training went."""


@dataclass(frozen=True)
class ShownProblem:
    benchmark: str
    problem: str
    answer: str
    why: str
    completions: list[dict[str, Any]]
    """Each `policy`'s first `answers`, as `text` and `verdict`, with the `successes` among all its `samples`."""


@dataclass(frozen=True)
class FinishedRun:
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
    examples: list[ShownProblem]
    weights: str
    """The final model's folder within the store."""
    title: str = ""
    estimate: Sequence[Table] = ()

    @property
    def profiling(self) -> dict[str, int]:
        """The FLOPs spent before the first step."""
        first = self.steps.head(1).to_dicts()
        return {
            name: sum(int(row[f"spent_{name}"] - row[f"flops_{name}"]) for row in first)
            for name in self.result["flops"]
        }
