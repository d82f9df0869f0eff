"""Attention over a prefix tree, plugged into transformers' attention interface.

The model runs on one row of packed tokens and never sees a mask or a cache: an `Attention` object, handed down
as a keyword argument, knows which tokens belong together.
"""

from inspect import signature
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from sgpo_core.cost.work import causal_pairs
from sgpo_core.modeling.tree import Indices, PrefixTree

IMPLEMENTATION = "sgpo_packed"


class Attention(Protocol):
    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None) -> Tensor:
        """All tensors are [tokens, heads, head_dim]; `k` and `v` may have fewer heads."""


class TreeAttention:
    """Gathers each branch's nodes and attends causally along it, so memory is linear in the tokens."""

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        branches = sorted(tree.branches(), key=len, reverse=True)
        lengths = [len(branch) for branch in branches]
        self._longest = lengths[0]
        self._offsets = torch.tensor(np.cumsum([0, *lengths]), dtype=torch.int32, device=device)
        self._flat, self._from_flat = _gather_and_return(branches, device)
        self._blocks = _similar_lengths(lengths)
        widths = [width for count, width in self._blocks for _ in range(count)]
        # Padding follows the real tokens, where a causal mask hides it from them.
        padded = [np.pad(b, (0, w - len(b)), constant_values=-1) for b, w in zip(branches, widths, strict=True)]
        self._padded, self._from_padded = _gather_and_return(padded, device)
        self.pairs = sum(map(causal_pairs, lengths))

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None) -> Tensor:
        if window is not None and window >= self._longest:
            window = None
        if _has_flash_kernel(q):
            return self._variable_length(q, k, v, scale, window)
        sizes = [count * width for count, width in self._blocks]
        gathered = [x.index_select(0, self._padded).split(sizes) for x in (q, k, v)]
        outputs = []
        for shape, *block in zip(self._blocks, *gathered, strict=True):
            mask = None if window is None else _window_mask(shape[1], window, q.device)
            block_q, block_k, block_v = (x.unflatten(0, shape) for x in block)
            outputs.append(_attend(block_q, block_k, block_v, mask, scale).flatten(0, 1))
        return torch.cat(outputs).index_select(0, self._from_padded)

    def _variable_length(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None) -> Tensor:
        q, k, v = (x.index_select(0, self._flat) for x in (q, k, v))
        options: dict[str, Any] = {"scale": scale, "window_size": (-1 if window is None else window - 1, 0)}
        if "enable_gqa" in signature(varlen_attn).parameters:
            options["enable_gqa"] = q.shape[1] != k.shape[1]
        else:  # torch 2.11
            k, v = _ungrouped(q, k), _ungrouped(q, v)
        output = varlen_attn(q, k, v, self._offsets, self._offsets, self._longest, self._longest, **options)
        assert isinstance(output, Tensor)
        return output.index_select(0, self._from_flat)


def _has_flash_kernel(q: Tensor) -> bool:
    return q.is_cuda and q.dtype == torch.bfloat16 and torch.cuda.get_device_capability(q.device)[0] >= 8


def _ungrouped(q: Tensor, shared: Tensor) -> Tensor:
    return shared.repeat_interleave(q.shape[1] // shared.shape[1], dim=1)


def _window_mask(length: int, window: int, device: torch.device) -> Tensor:
    return torch.ones(length, length, dtype=torch.bool, device=device).tril().triu(1 - window)


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    """On [batch, tokens, heads, head_dim]; causal where there is no mask."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    if q.is_cuda:  # CUDA's float32 kernel has no grouped heads, and its fallback takes quadratic memory.
        k, v = _ungrouped(q, k), _ungrouped(q, v)
    output = scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=True)
    return output.transpose(1, 2)


def _similar_lengths(descending: list[int]) -> list[tuple[int, int]]:
    """Blocks of (branches, width) in which padding is at most a quarter."""
    blocks: list[tuple[int, int]] = []
    for length in descending:
        if blocks and 4 * length >= 3 * blocks[-1][1]:
            blocks[-1] = (blocks[-1][0] + 1, blocks[-1][1])
        else:
            blocks.append((1, length))
    return blocks


def _gather_and_return(branches: list[Indices], device: torch.device) -> tuple[Tensor, Tensor]:
    """The node at each place along the branches (-1 pads), and each node's first place."""
    nodes = np.concatenate(branches)
    distinct, first = np.unique(nodes, return_index=True)
    return torch.from_numpy(nodes.clip(min=0)).to(device), torch.from_numpy(first[distinct >= 0]).to(device)


def _dispatch(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    packed_attention: Attention,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    # Under autocast the rotary embedding leaves queries and keys in float32.
    q, k, v = (x[0].transpose(0, 1).to(value.dtype) for x in (query, key, value))
    layer = module.layer_idx
    assert isinstance(layer, int)
    return packed_attention(layer, q, k, v, scaling, sliding_window)[None], None


AttentionInterface.register(IMPLEMENTATION, _dispatch)
# torch may prefer cuDNN on an H100. It builds a plan for each new shape, and decoding has one at every token.
torch.backends.cuda.enable_cudnn_sdp(False)
