"""Holds out a fair share of a source as its benchmark, and keeps the twins of those problems out of training."""

import hashlib
import re
from collections.abc import Iterator

import numpy as np
import polars as pl
from numpy.typing import NDArray

from sgpo_core.errors import InputError
from sgpo_core.problems.prompts.instructions import unwrapped

# Numbers are left out, since a variation changes them first. Han script has no spaces, so each character counts.
_WORD = re.compile(r"[\u4e00-\u9fff]|[^\W\d_\u4e00-\u9fff]+")
# Twins are similar and share a rare word, such as a name, or else are much alike. Mathematics has so few words that
# unrelated problems are often merely similar.
_SIMILAR, _ALIKE = 0.35, 0.6
_RARE = 40  # problems that have the word
# Problems that have more twins than a story has retellings, or than a tenth of a small source, fill in a template.
# Its instances, such as distinct sums, are a fair test of each other.
_FEW_TWINS, _MANY_TWINS = 5, 60
_PAIRS_AT_ONCE = 1 << 22
_OWN_BENCHMARK = "name a benchmark of your own in data.eval"


def held_out(problems: pl.DataFrame, share: float, seed: int) -> pl.Series:
    """Which problems are held out. Each is drawn by itself, so other rows do not change its draw."""
    draws = (hashlib.sha256(f"holdout:{seed}:{own}".encode()).digest() for own in problems["problem_id"])
    held = pl.Series([int.from_bytes(draw[:8]) < share * 2**64 for draw in draws])
    if held.all() or not held.any():
        raise InputError(
            f"Holding out {share:g} of these {len(problems):,} problems leaves one side empty. "
            f"Change the share or data.seed, or {_OWN_BENCHMARK}."
        )
    return held


def trained_on(problems: pl.DataFrame, held: pl.Series, by_text: bool = True) -> pl.Series:
    """Which problems are neither held out nor a twin of one that is."""
    if not by_text:
        return ~held
    left = ~held.to_numpy()
    for twins in twins_of(problems, held):
        left[twins] = False
    if 5 * left.sum() < (~held).sum():
        raise InputError(
            f"These problems are so alike that only {left.sum():,} of {len(problems):,} have no twin among the "
            f"{held.sum():,} held out. Hold out a smaller share, or {_OWN_BENCHMARK}."
        )
    return pl.Series(left)


def twins_of(problems: pl.DataFrame, chosen: pl.Series) -> Iterator[NDArray[np.intp]]:
    """For each chosen problem, the places of its twins, by the cosine of their words, weighted by rarity."""
    from scipy import sparse

    texts = list(map(unwrapped, problems["problem"]))
    vocabulary: dict[str, int] = {}
    found = (_WORD.findall(text.lower()) or [text] for text in texts)
    words = [{vocabulary.setdefault(word, len(vocabulary)) for word in own} for own in found]
    rows, columns = np.array([(row, word) for row, own in enumerate(words) for word in sorted(own)]).T
    counts = np.bincount(columns)
    weights = np.log((len(texts) + 1) / counts)[columns]
    vectors = sparse.csr_array((weights / np.sqrt(np.bincount(rows, weights**2))[rows], (rows, columns)))
    rare = vectors[:, counts <= _RARE]
    all_vectors, all_rare = vectors.T.tocsr(), rare.T.tocsr()
    most = min(max(_FEW_TWINS, len(texts) // 10), _MANY_TWINS)
    places, at_once = np.flatnonzero(chosen), max(1, _PAIRS_AT_ONCE // len(texts))
    for block in (places[start : start + at_once] for start in range(0, len(places), at_once)):
        cosines = (vectors[block] @ all_vectors).toarray()
        share_a_rare_word = (rare[block] @ all_rare).toarray() > 0
        for twins in map(np.flatnonzero, (cosines >= _ALIKE) | (share_a_rare_word & (cosines >= _SIMILAR))):
            yield twins if len(twins) <= most else twins[:0]
