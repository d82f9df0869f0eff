"""How a benchmark's problems moved between buckets, and on which of them the gain was made."""

from typing import Any

import polars as pl

from sgpo_core.evaluation.scores import pass_rates

BUCKETS = ("unsolved", "learnable", "trivial")


def moves(base_grades: pl.DataFrame, final_grades: pl.DataFrame, threshold: float) -> list[dict[str, Any]]:
    """For each of the base model's buckets: its `problems`, where they are `now`, and their part of the `gain`."""
    base, final = pass_rates(base_grades), pass_rates(final_grades)
    both = sorted(base.keys() & final.keys())

    def bucket(rate: float) -> str:
        return BUCKETS[(rate > 0) + (rate > threshold + 1e-9)]

    rows = []
    for name in BUCKETS if both else ():
        own = [problem for problem in both if bucket(base[problem]) == name]
        now = {after: sum(bucket(final[problem]) == after for problem in own) for after in BUCKETS}
        gain = sum(final[problem] - base[problem] for problem in own) / len(both)
        rows.append({"bucket": name, "problems": len(own), "now": now, "gain": gain})
    return rows
