"""Keys and values in fixed slots, written in place."""

from collections.abc import Callable, Sequence
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import PreTrainedModel

from sgpo_core.config.defaults import TORCH_CACHE_SHARE, TORCH_CPU_CACHE_BYTES
from sgpo_core.modeling.attention import Attention
from sgpo_core.modeling.tree import PrefixTree

# Finite, so that a query which sees no key gets no weight rather than NaN.
_HIDDEN = -1e30


class Slots:
    def __init__(self, model: PreTrainedModel) -> None:
        config = model.config.get_text_config()
        heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        self.token_bytes = 2 * config.num_hidden_layers * heads * head_dim * model.dtype.itemsize
        shape = (config.num_hidden_layers, 2, 0, heads, 0, head_dim)
        self.store = torch.zeros(shape, dtype=model.dtype, device=model.device)
        self.count = self.length = 0

    def resize(self, count: int, length: int, taken: int) -> None:
        if (count, length) == (self.count, self.length):
            return
        layers, _, _, heads, _, head_dim = self.store.shape
        # Through the host and a layer at a time, since a GPU has no room for a second copy.
        kept, self.store = [layer[:, :taken].cpu() for layer in self.store], self.store.new_empty(0)
        # Zeros, since a masked place still multiplies into the output, and garbage may be NaN.
        self.store = self.store.new_zeros((layers, 2, count, heads, length, head_dim))
        for layer, own in zip(self.store, kept, strict=True):
            layer[:, : own.shape[1], :, : self.length] = own
        self.count, self.length = count, length

    def copy(self, source: int, target: int, length: int) -> None:
        self.store[:, :, target, :, :length] = self.store[:, :, source, :, :length]

    def filling(self, tree: PrefixTree, first_slot: int, attention: Attention) -> Attention:
        """`attention`, which also leaves each path of the tree in a slot."""
        places = [(first_slot + i, *place) for i, path in enumerate(tree.paths) for place in enumerate(path.tolist())]
        slots, positions, nodes = torch.tensor(places, device=self.store.device).unbind(1)

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None) -> Tensor:
            keys, values = self.store[layer]
            keys[slots, :, positions], values[slots, :, positions] = k[nodes], v[nodes]
            return attention(layer, q, k, v, scale, window)

        return attend


class Seating:
    """Gathers the tokens that read the same slot, so that attention reads its keys once for all of them.

    The heads that share a key head act as further queries, for the same reason.
    """

    def __init__(self, slots: Sequence[int], positions: Sequence[int], device: torch.device) -> None:
        self.count = max(slots) + 1
        self.slots, self.positions = torch.tensor([slots, positions], device=device)
        self._members: Tensor | None = None
        if list(slots) != list(range(self.count)):
            seats, filled = [], [0] * self.count
            for slot in slots:
                seats.append(filled[slot])
                filled[slot] += 1
            self._seated = self.slots, torch.tensor(seats, device=device)
            # A slot with fewer tokens than another repeats token 0, and those results are never read.
            empty = self.slots.new_zeros(self.count, max(filled))
            self._members = empty.index_put_(self._seated, torch.arange(len(slots), device=device))

    def gather(self, q: Tensor, key_heads: int) -> Tensor:
        """From [tokens, heads, head_dim] to [slots, key heads, queries, head_dim]."""
        grouped = torch.unflatten(q, 1, (key_heads, -1))
        return grouped if self._members is None else grouped[self._members].transpose(1, 2).flatten(2, 3)

    def scatter(self, x: Tensor) -> Tensor:
        """From [slots, key heads, queries, ...] to [tokens, heads, ...]."""
        if self._members is not None:
            x = x.unflatten(2, (self._members.shape[1], -1)).transpose(1, 2)[self._seated]
        return x.flatten(1, 2)

    def mask(self, keys: Tensor, group: int, window: int | None, filled: Tensor | None = None) -> Tensor:
        """In the additive form that a kernel would otherwise make in every layer. `group` heads share a key head."""
        own, places = self._members, torch.arange(keys.shape[2], device=keys.device)
        positions = self.positions[:, None] if own is None else self.positions[own].repeat_interleave(group, 1)
        behind = positions[..., None] - places
        visible = behind >= 0 if filled is None else places < filled[:, None, None]
        hidden = ~visible.expand_as(behind) if window is None else ~visible | (behind >= window)
        return keys.new_zeros(hidden.shape).masked_fill_(hidden, _HIDDEN)[:, None]


class KVCache:
    """The rows being decoded always fill the first slots, so attention reads a view and copies nothing."""

    def __init__(self, model: PreTrainedModel, spared_bytes: int) -> None:
        self._rows = Slots(model)
        self._most_tokens = _budget(model.device, spared_bytes) // self._rows.token_bytes
        self._wanted_length = 0

    @property
    def slots(self) -> int:
        return self._rows.count

    def expect(self, prompt: int, answer: int) -> None:
        self._wanted_length = max(self._wanted_length, prompt + answer)

    def holds(self, prompt: int, answer: int) -> bool:
        return prompt + answer <= self._rows.length

    def grow(self, wanted_slots: int, taken: int) -> None:
        """As far as memory allows. Longer slots are fewer, so they may have to wait until fewer are taken."""
        if (slots := self._affordable(wanted_slots, self._wanted_length)) >= taken:
            self._rows.resize(slots, self._wanted_length, taken)

    def copy(self, source: int, target: int, length: int) -> None:
        self._rows.copy(source, target, length)

    def keep(self, rows: int) -> None:
        """Only this many of the first slots are still in use."""

    def prefilling(self, tree: PrefixTree, first_slot: int, attention: Attention) -> Attention:
        return self._rows.filling(tree, first_slot, attention)

    def decoding(self, slots: Sequence[int], at: Sequence[int]) -> Attention:
        """Attention for new tokens in these slots, which are all of the first ones, at these positions."""
        seating = Seating(slots, at, self._rows.store.device)
        extend = self._extending(seating, max(at) + 1)

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None) -> Tensor:
            return seating.scatter(scaled_dot_product_attention(*extend(layer, q, k, v, window), scale=scale))

        return attend

    def _affordable(self, wanted_slots: int, length: int) -> int:
        return max(1, min(max(wanted_slots, self.slots), self._most_tokens // length))

    def _extending(self, seating: Seating, length: int) -> Callable[..., tuple[Tensor, Tensor, Tensor, Tensor]]:
        """A function that stores a layer's new keys and values, and returns the arguments of its attention.

        Those of a rejected draft stay where they are, masked, until later tokens overwrite them.
        """
        store, slots, positions = self._rows.store[:, :, : seating.count, :, :length], seating.slots, seating.positions
        mask = cache(partial(seating.mask, store[0, 0]))

        def extend(
            layer: int, q: Tensor, k: Tensor, v: Tensor, window: int | None
        ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
            keys, values = store[layer]
            keys[slots, :, positions], values[slots, :, positions] = k, v
            return seating.gather(q, k.shape[1]), keys, values, mask(q.shape[1] // k.shape[1], window)

        return extend


def _budget(device: torch.device, spared_bytes: int) -> int:
    if device.type != "cuda":
        return TORCH_CPU_CACHE_BYTES
    idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(TORCH_CACHE_SHARE * (torch.cuda.mem_get_info(device)[0] + idle - spared_bytes))
