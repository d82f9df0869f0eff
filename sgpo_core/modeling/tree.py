"""Token sequences merged on their common prefixes, so that each prefix is computed once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class PrefixTree:
    tokens: Indices
    """[nodes]"""
    positions: Indices
    """[nodes]"""
    paths: list[Indices]
    """For each sequence, in the order given, the node of each of its tokens."""

    @classmethod
    def of(cls, sequences: Sequence[Sequence[int]]) -> "PrefixTree":
        tokens: list[int] = []
        positions: list[int] = []
        paths: dict[int, Indices] = {}
        previous: Sequence[int] = ()
        path = np.empty(0, np.int64)
        for index in sorted(range(len(sequences)), key=lambda i: tuple(sequences[i])):
            sequence = sequences[index]
            shared = common_prefix(previous, sequence)
            fresh = np.arange(len(tokens), len(tokens) + len(sequence) - shared)
            paths[index] = path = np.concatenate([path[:shared], fresh])
            tokens += sequence[shared:]
            positions += range(shared, len(sequence))
            previous = sequence
        return cls(np.array(tokens), np.array(positions), [paths[i] for i in range(len(sequences))])

    def branches(self) -> list[Indices]:
        """The paths that end in a leaf. Together they hold every node."""
        inner = np.zeros(len(self.tokens), bool)
        for path in self.paths:
            inner[path[:-1]] = True
        return list({int(path[-1]): path for path in self.paths if not inner[path[-1]]}.values())


def common_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    for length, (a, b) in enumerate(zip(first, second, strict=False)):
        if a != b:
            return length
    return min(len(first), len(second))
