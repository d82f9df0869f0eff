"""A CPU's KV cache. Reading keys is most of what attention costs there, so a group reads its prompt's only once."""

from collections.abc import Sequence
from functools import cache, partial

import torch
from torch import Tensor
from transformers import PreTrainedModel

from sgpo_core.modeling.attention import Attention
from sgpo_core.modeling.tree import PrefixTree
from sgpo_core.rollout.kv_cache import KVCache, Seating, Slots

# Below this, the keys stay in the processor's cache, and a second attention costs more than it saves.
_LEAST_TOKEN_BYTES = 2**13


def cache_for(model: PreTrainedModel, spared_bytes: int) -> KVCache:
    gains = model.device.type == "cpu" and Slots(model).token_bytes >= _LEAST_TOKEN_BYTES
    return (SharedPromptCache if gains else KVCache)(model, spared_bytes)


class SharedPromptCache(KVCache):
    """Attends to a prompt and to an answer apart, and weighs the two results by their softmax masses."""

    def __init__(self, model: PreTrainedModel, spared_bytes: int) -> None:
        super().__init__(model, spared_bytes)
        self._prompts, self._wanted_prompt = Slots(model), 0
        self._prompt_of: dict[int, int] = {}
        """For each row's slot, the slot of its prompt."""
        self._prompt_lengths: dict[int, int] = {}

    def expect(self, prompt: int, answer: int) -> None:
        self._wanted_prompt, self._wanted_length = max(self._wanted_prompt, prompt), max(self._wanted_length, answer)

    def holds(self, prompt: int, answer: int) -> bool:
        return prompt <= self._prompts.length and answer <= self._rows.length

    def grow(self, wanted_slots: int, taken: int) -> None:
        if (slots := self._affordable(wanted_slots, self._wanted_prompt + self._wanted_length)) >= taken:
            self._rows.resize(slots, self._wanted_length, taken)
            self._prompts.resize(min(slots, self._prompts.count), self._wanted_prompt, len(self._prompt_lengths))

    def copy(self, source: int, target: int, length: int) -> None:
        self._prompt_of[target] = prompt = self._prompt_of[source]
        self._rows.copy(source, target, length - self._prompt_lengths[prompt])

    def keep(self, rows: int) -> None:
        """Closes the gaps that the other rows' prompts leave."""
        used = {self._prompt_of[row] for row in range(rows)}
        moves = dict(zip(sorted(used - set(range(len(used)))), sorted(set(range(len(used))) - used), strict=True))
        for source, target in moves.items():
            self._prompts.copy(source, target, self._prompt_lengths[source])
        self._prompt_lengths = {moves.get(slot, slot): self._prompt_lengths[slot] for slot in used}
        self._prompt_of = {row: moves.get(self._prompt_of[row], self._prompt_of[row]) for row in range(rows)}

    def prefilling(self, tree: PrefixTree, first_slot: int, attention: Attention) -> Attention:
        prompts, first = self._prompts, len(self._prompt_lengths)
        for number, path in enumerate(tree.paths):
            self._prompt_of[first_slot + number], self._prompt_lengths[first + number] = first + number, len(path)
        if (needed := len(self._prompt_lengths)) > prompts.count:
            prompts.resize(max(needed, min(2 * first, self.slots)), prompts.length, first)
        return prompts.filling(tree, first, attention)

    def decoding(self, slots: Sequence[int], at: Sequence[int]) -> Attention:
        prompts, device = [self._prompt_of[slot] for slot in slots], self._rows.store.device
        lengths = [self._prompt_lengths[prompt] for prompt in range(len(self._prompt_lengths))]
        in_answer = [position - lengths[prompt] for position, prompt in zip(at, prompts, strict=True)]
        by_row, by_prompt = Seating(slots, in_answer, device), Seating(prompts, at, device)
        extend = self._extending(by_row, max(in_answer) + 1)
        store = self._prompts.store[:, :, : len(lengths), :, : max(lengths)]
        mask = cache(partial(by_prompt.mask, store[0, 0], filled=torch.tensor(lengths)))

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None) -> Tensor:
            answer, answer_mass = map(by_row.scatter, _attention_and_log_mass(*extend(layer, q, k, v, window), scale))
            queries, (keys, values) = by_prompt.gather(q, k.shape[1]), store[layer]
            found = _attention_and_log_mass(queries, keys, values, mask(q.shape[1] // k.shape[1], window), scale)
            prompt, prompt_mass = map(by_prompt.scatter, found)
            share = (prompt_mass - answer_mass).sigmoid_()[..., None]
            return answer.float().lerp_(prompt.float(), share).to(q.dtype)

        return attend


def _attention_and_log_mass(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float | None
) -> tuple[Tensor, Tensor]:
    return torch._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=mask, scale=scale)
