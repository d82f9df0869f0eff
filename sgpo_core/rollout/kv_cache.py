"""Keys and values in fixed slots, written in place."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import PreTrainedModel

from sgpo_core.config.defaults import TORCH_CACHE_SHARE, TORCH_CPU_CACHE_BYTES
from sgpo_core.modeling.attention import Attention
from sgpo_core.modeling.tree import PrefixTree


class KVCache:
    """The rows being decoded always fill the first slots, so attention reads a view and copies nothing."""

    def __init__(self, model: PreTrainedModel, spared_bytes: int) -> None:
        config = model.config.get_text_config()
        heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        token_bytes = 2 * config.num_hidden_layers * heads * head_dim * model.dtype.itemsize
        self._most_tokens = _budget(model.device, spared_bytes) // token_bytes
        shape = (config.num_hidden_layers, 2, 0, heads, 0, head_dim)
        self._store = torch.zeros(shape, dtype=model.dtype, device=model.device)
        self.slots = self.length = 0

    def grow(self, wanted_slots: int, length: int, taken: int) -> None:
        """As far as memory allows. Longer slots are fewer, so they may have to wait until fewer are taken."""
        length = max(length, self.length)
        slots = max(1, min(max(wanted_slots, self.slots), self._most_tokens // length))
        if (slots, length) == (self.slots, self.length) or slots < taken:
            return
        layers, _, _, heads, _, head_dim = self._store.shape
        # Through the host and a layer at a time, since a GPU has no room for a second copy.
        kept, self._store = [layer[:, :taken].cpu() for layer in self._store], self._store.new_empty(0)
        # Zeros, since a masked place still multiplies into the output, and garbage may be NaN.
        self._store = self._store.new_zeros((layers, 2, slots, heads, length, head_dim))
        for layer, own in zip(self._store, kept, strict=True):
            layer[:, :taken, :, : self.length] = own
        self.slots, self.length = slots, length

    def copy(self, source: int, target: int, length: int) -> None:
        self._store[:, :, target, :, :length] = self._store[:, :, source, :, :length]

    def prefilling(self, tree: PrefixTree, first_slot: int, attention: Attention) -> Attention:
        """`attention`, which also leaves each path of the tree in a slot."""
        places = [(first_slot + i, *place) for i, path in enumerate(tree.paths) for place in enumerate(path.tolist())]
        slots, positions, nodes = torch.tensor(places, device=self._store.device).unbind(1)

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None) -> Tensor:
            keys, values = self._store[layer]
            keys[slots, :, positions], values[slots, :, positions] = k[nodes], v[nodes]
            return attention(layer, q, k, v, scale, window)

        return attend

    def decoding(self, at: Sequence[int]) -> Attention:
        """Attention for one new token in each of the first slots, at these positions."""
        device, rows, length = self._store.device, len(at), max(at) + 1
        slots, positions = torch.arange(rows, device=device), torch.tensor(at, device=device)
        behind = (positions[:, None] - torch.arange(length, device=device))[:, None, None]
        masks: dict[int | None, Tensor] = {}

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None) -> Tensor:
            keys, values = self._store[layer, :, :rows, :, :length]
            keys[slots, :, positions], values[slots, :, positions] = k, v
            if window not in masks:
                masks[window] = _additive((behind >= 0) & (behind < (window or length)), q.dtype)
            # The heads that share a key head act as its queries, so keys are read once.
            grouped = q.unflatten(1, (k.shape[1], -1))
            return scaled_dot_product_attention(grouped, keys, values, masks[window], scale=scale).flatten(1, 2)

        return attend


def _additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """A boolean mask in the form that the kernel would otherwise convert it to in every layer."""
    return torch.zeros(visible.shape, dtype=dtype, device=visible.device).masked_fill_(~visible, -torch.inf)


def _budget(device: torch.device, spared_bytes: int) -> int:
    if device.type != "cuda":
        return TORCH_CPU_CACHE_BYTES
    idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(TORCH_CACHE_SHARE * (torch.cuda.mem_get_info(device)[0] + idle - spared_bytes))
