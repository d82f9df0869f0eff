"""Holds out a fair share of a source as its benchmark, and keeps the twins of those problems out of training."""

import hashlib
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

from sgpo_core.errors import InputError
from sgpo_core.problems.problem_set import problem_id
from sgpo_core.problems.prompts.instructions import unwrapped

# Numbers are left out, since a variation changes them first. Han script has no spaces, so each character counts.
_WORD = re.compile(r"[\u4e00-\u9fff]|[^\W\d_\u4e00-\u9fff]+")
_OPENING_LETTERS = 24
# Twins are similar and share a rare word, such as a name, or else are much alike. Mathematics has so few words that
# unrelated problems are often merely similar.
_SIMILAR, _ALIKE = 0.35, 0.6
_RARE = 40  # problems that have the word
_ROWS_AT_ONCE = 512
_OWN_BENCHMARK = "name a benchmark of your own in data.eval"


def held_out(problems: pl.DataFrame, share: float, seed: int, by_text: bool = True) -> pl.Series:
    """Which problems are held out. Each has the same chance, and other rows do not change its draw."""
    lots = _lots(problems["problem"].to_list()) if by_text else problems["problem_id"]
    draws = (hashlib.sha256(f"holdout:{seed}:{lot}".encode()).digest() for lot in lots)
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
    left = ~held & ~pl.Series(_twins(list(map(unwrapped, problems["problem"])), held.to_numpy()))
    if 4 * left.sum() < (~held).sum():
        raise InputError(
            f"These problems are so alike that only {left.sum():,} of {len(problems):,} have no twin among the "
            f"{held.sum():,} held out. Hold out a smaller share, or {_OWN_BENCHMARK}."
        )
    return left


def _lots(texts: Sequence[str]) -> list[str]:
    """What each text is drawn by. Retellings mostly open alike, so drawing by the opening costs training few twins."""
    openings = ["".join(_WORD.findall(unwrapped(text).lower()))[:_OPENING_LETTERS] for text in texts]
    # An instruction that opens much of the file tells no story, and one draw for all of those would be no sample.
    stock = {opening for opening, count in Counter(openings).items() if count > max(5, len(texts) / 10) or not opening}
    return [problem_id(text) if own in stock else own for own, text in zip(openings, texts, strict=True)]


def _twins(texts: Sequence[str], held: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Which texts have a twin among the held ones, by the cosine of their words, weighted by rarity."""
    from scipy import sparse

    vocabulary: dict[str, int] = {}
    found = (_WORD.findall(text.lower()) or [text] for text in texts)
    words = [{vocabulary.setdefault(word, len(vocabulary)) for word in own} for own in found]
    rows, columns = np.array([(row, word) for row, own in enumerate(words) for word in sorted(own)]).T
    counts = np.bincount(columns)
    weights = np.log((len(texts) + 1) / counts)[columns]
    vectors = sparse.csr_array((weights / np.sqrt(np.bincount(rows, weights**2))[rows], (rows, columns)))
    rare = vectors[:, counts <= _RARE]
    held_vectors, held_rare = vectors[held].T.tocsr(), rare[held].T.tocsr()

    def among(block: slice) -> NDArray[np.bool_]:
        cosines = (vectors[block] @ held_vectors).toarray()
        share_a_rare_word = (rare[block] @ held_rare).toarray() > 0
        return np.asarray((cosines >= np.where(share_a_rare_word, _SIMILAR, _ALIKE)).any(axis=1))

    return np.concatenate([among(slice(start, start + _ROWS_AT_ONCE)) for start in range(0, len(texts), _ROWS_AT_ONCE)])
