"""Proof that a sampler holds the weights that it was sent."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple
from zlib import crc32

import torch
from torch import Tensor

from sgpo_core.errors import SgpoError
from sgpo_core.modeling.model import NamedTensors

_LAYER = re.compile(r"\.(\d+)\.")
_INTEGERS = {2: torch.int16, 4: torch.int32}
_SLICE_ELEMENTS = 2**24


Checksum = list[tuple[Tensor, Tensor]]
"""For each slice of a tensor, the sums of its rows' and its columns' bit patterns. They stay on the tensor's device."""


class Reading(NamedTuple):
    """A checksum on the host."""

    digest: int
    """Of all its sums, so it changes when values move."""
    total: int
    """Of all bit patterns. Fusing, transposing, splitting or zero-padding tensors keeps it, modulo 2³²."""


def checksum(tensor: Tensor, dtype: torch.dtype | None = None) -> Checksum:
    """Of the tensor as rounded to `dtype`. It works in slices, since the device may be nearly full."""
    matrix, sums = torch.atleast_2d(tensor.detach()).flatten(0, -2), []
    for rows in matrix.split(max(1, _SLICE_ELEMENTS // max(1, matrix.shape[1]))):
        # Adding zero turns -0.0 into 0.0, which reading a weight back through a product does not keep apart.
        values = rows.to(dtype or rows.dtype) + 0.0
        bits = values.view(_INTEGERS[values.dtype.itemsize])
        # Letting sums wrap around is three times as fast as widening every element to 64 bits.
        sums.append((bits.sum(1, dtype=torch.int32), bits.sum(0, dtype=torch.int32)))
    return sums


def read(checksums: Iterable[tuple[str, Checksum]]) -> list[tuple[str, Reading]]:
    """In one copy, since each copy to the host waits for all the device's work."""
    named = list(checksums)
    if not (sums := [part for _, slices in named for pair in slices for part in pair]):
        return []
    joined = torch.cat([part.to(sums[0].device) for part in sums]).cpu()
    on_host, readings = (part.numpy() for part in joined.split([len(part) for part in sums])), []
    for name, slices in named:
        digest = total = 0
        for _ in slices:
            rows, columns = next(on_host), next(on_host)
            digest, total = crc32(columns.data, crc32(rows.data, digest)), total + int(rows.sum())
        readings.append((name, Reading(digest, total)))
    return readings


def recorded(tensors: NamedTensors, checksums: dict[str, Checksum]) -> Iterator[tuple[str, Tensor]]:
    """Passes the tensors on, and leaves their checksums behind."""
    for name, tensor in tensors:
        checksums[name] = checksum(tensor)
        yield name, tensor


def digests_of(checksums: Mapping[str, Checksum]) -> dict[str, int]:
    """What the two ends of a transfer compare."""
    return {name: each.digest for name, each in read(checksums.items())}


def by_layer(readings: Iterable[tuple[str, Reading]]) -> dict[str, int]:
    """What can be compared with a sampler that names, fuses and splits tensors in its own way."""
    totals: Counter[str] = Counter()
    for name, (_, total) in readings:
        layer = _LAYER.search(name)
        totals[f"layer {layer[1]}" if layer else "the embeddings, head or last norm"] += total
    return {part: total % 2**32 for part, total in totals.items() if total % 2**32}


def verify(sent: Mapping[str, object], held: Mapping[str, object]) -> None:
    if wrong := [part for part in {**sent, **held} if sent.get(part) != held.get(part)]:
        raise SgpoError(
            f"The weight sync failed: the sampler's tensors differ from the learner's in {', '.join(wrong[:4])}."
        )
