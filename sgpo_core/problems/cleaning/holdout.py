"""Holds out a share of a source as its benchmark, without parting a problem from its variations."""

import hashlib
import re
from collections.abc import Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

from sgpo_core.errors import InputError

# Numbers are left out, since a variation changes them first. Han script has no spaces, so each character counts.
_WORD = re.compile(r"[\u4e00-\u9fff]|[^\W\d_\u4e00-\u9fff]+")
# In SVAMP, whose problems are variations of 100 stories, the closest pairs below this tell different stories.
_SIMILAR = 0.35
_ROWS_AT_ONCE = 512


def families(texts: Sequence[str]) -> NDArray[np.int32]:
    """A label for each text. Texts share one if a chain of similar texts joins them, by the cosine of their words."""
    from scipy import sparse
    from scipy.sparse.csgraph import connected_components

    vocabulary: dict[str, int] = {}
    found = (_WORD.findall(text.lower()) or [text] for text in texts)
    words = [{vocabulary.setdefault(word, len(vocabulary)) for word in own} for own in found]
    rows, columns = np.array([(row, word) for row, own in enumerate(words) for word in sorted(own)]).T
    weights = np.log((len(texts) + 1) / np.bincount(columns))[columns]
    vectors = sparse.csr_array((weights / np.sqrt(np.bincount(rows, weights**2))[rows], (rows, columns)))
    blocks = (vectors[start : start + _ROWS_AT_ONCE] for start in range(0, len(texts), _ROWS_AT_ONCE))
    similar = sparse.vstack([block @ vectors.T >= _SIMILAR for block in blocks])
    labels: NDArray[np.int32] = connected_components(similar, directed=False)[1]
    return labels


def held_out(problems: pl.DataFrame, share: float, seed: int, by_text: bool = True) -> pl.Series:
    """Which problems are held out: whole families in a seeded order, each that still fits into the share."""
    labels = pl.Series(families(problems["problem"].to_list())) if by_text else problems["problem_id"]
    labelled = problems.select("problem_id", family=labels)
    sizes = labelled.group_by("family").agg(pl.len(), pl.min("problem_id")).rows()
    wanted = room = round(share * len(problems))
    chosen = []
    for family, size, _ in sorted(sizes, key=lambda row: hashlib.sha256(f"{seed}:{row[2]}".encode()).digest()):
        if size <= min(room, len(problems) - 1):
            chosen.append(family)
            room -= size
    if 2 * room >= wanted:
        raise InputError(
            f"Cannot hold out {share:g} of these {len(problems):,} problems without parting one from its variations: "
            f"the largest family of similar problems has {max(row[1] for row in sizes):,}. "
            "Name a benchmark of your own in data.eval."
        )
    return labelled["family"].is_in(chosen)
