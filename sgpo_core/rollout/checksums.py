"""Proof that a sampler holds the weights that it was sent."""

import re
from collections import Counter

import torch
from torch import Tensor

from sgpo_core.errors import SgpoError
from sgpo_core.modeling.model import NamedTensors

_LAYER = re.compile(r"\.(\d+)\.")
_INTEGERS = {2: torch.int16, 4: torch.int32}


def bit_sum(tensor: Tensor) -> int:
    # Adding zero turns -0.0 into 0.0, which reading a weight back through a product does not keep apart.
    bits = (tensor.detach() + 0.0).view(_INTEGERS[tensor.dtype.itemsize])
    # Letting the sum wrap around is three times as fast as widening every element to 64 bits.
    return int(bits.sum(dtype=torch.int32))


class Checksums:
    """Sums of bit patterns modulo 2³², by layer. Fusing, transposing, splitting or zero-padding tensors keeps them."""

    def __init__(self, tensors: NamedTensors = ()) -> None:
        self.sums: Counter[str] = Counter()
        for name, tensor in tensors:
            self.add(name, tensor)

    def add(self, name: str, tensor: Tensor) -> None:
        self.add_sum(name, bit_sum(tensor))

    def add_sum(self, name: str, total: int) -> None:
        layer = _LAYER.search(name)
        part = f"layer {layer[1]}" if layer else "the embeddings, head or last norm"
        self.sums[part] = (self.sums[part] + total) % 2**32

    def verify(self, read_back: "Checksums") -> None:
        if wrong := [part for part in {**self.sums, **read_back.sums} if self.sums[part] != read_back.sums[part]]:
            raise SgpoError(
                f"The weight sync failed: the sampler's tensors differ from the learner's in {', '.join(wrong[:4])}."
            )
