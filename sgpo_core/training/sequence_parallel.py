"""Several ranks share one micro-batch's tokens, and exchange heads for tokens around attention, with Ulysses."""

from math import gcd

import torch
from deepspeed.sequence.layer import DistributedAttention
from torch import Tensor, distributed
from torch.nn.functional import pad

from sgpo_core.modeling.attention import Attention
from sgpo_core.training.policy import TokenShare


class Ulysses(TokenShare):
    def __init__(self, group: distributed.ProcessGroup) -> None:
        self._group, self._rank, self.ranks = group, group.rank(), group.size()

    def of(self, values: Tensor) -> Tensor:
        return pad(values, (0, -len(values) % self.ranks)).chunk(self.ranks)[self._rank]

    def locate(self, nodes: Tensor, length: int) -> tuple[Tensor, Tensor | None]:
        own = nodes // length == self._rank
        # The others' targets are scored at a stand-in, so that every rank calls the head, as ZeRO-3 needs.
        return (nodes % length).where(own, 0), own

    def joined(self, scores: Tensor, own: Tensor | None) -> Tensor:
        assert own is not None
        everyones = scores.detach().where(own, 0)
        distributed.all_reduce(everyones, group=self._group)
        # Each rank has the whole loss, and its gradient through its own targets. ZeRO sums those.
        return torch.where(own, scores, everyones)

    def attention(self, whole: Attention) -> Attention:
        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None) -> Tensor:
            def on_own_heads(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
                output = whole(layer, q[0], k[0], v[0], scale, window)
                return pad(output, (0, 0, 0, 0, 0, q.shape[1] - len(output)))[None]

            # Each rank needs at least one whole key head.
            k, v = (own.repeat_interleave(self.ranks // gcd(self.ranks, own.shape[1]), 1) for own in (k, v))
            exchange = DistributedAttention(on_own_heads, self._group, scatter_idx=2, gather_idx=1)
            output: Tensor = exchange(q[None], k[None], v[None], batch_dim_idx=0)
            return output[0]

        return attend
