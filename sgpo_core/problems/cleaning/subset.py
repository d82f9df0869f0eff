"""Seeded subsets of problems."""

import hashlib

import polars as pl


def take(problems: pl.DataFrame, limit: int | None, seed: int) -> pl.DataFrame:
    """The `limit` problems that rank first under the seed, in their own order. A larger limit only adds problems."""
    if limit is None or limit >= problems.height:
        return problems
    ranks = [hashlib.sha256(f"{seed}:{each}".encode()).digest() for each in problems["problem_id"]]
    return problems[sorted(sorted(range(len(ranks)), key=ranks.__getitem__)[:limit])]
