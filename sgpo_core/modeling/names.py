"""Where a tensor goes by another name in files or in vLLM than in transformers' model."""

from collections.abc import Callable, Container, Iterable, Iterator
from itertools import count, takewhile

import torch
from torch import Tensor

_GPT_OSS_EXPERTS = {
    "gate_up_proj": "w13_weight",
    "gate_up_proj_bias": "w13_bias",
    "down_proj": "w2_weight",
    "down_proj_bias": "w2_bias",
}
_MIXTRAL = ".mlp.", ".block_sparse_moe."
_MIXTRAL_EXPERTS = {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}


def for_files(model_type: str, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Under names that both transformers and vLLM read. vLLM ignores Mixtral's experts when they are stacked."""
    for name, tensor in tensors:
        if model_type != "mixtral":
            yield name, tensor
        elif parts := _MIXTRAL_EXPERTS.get(name.rpartition(".")[2]):
            for index, expert in enumerate(tensor):
                yield from zip(_mixtral_names(name, index), map(torch.clone, expert.chunk(len(parts))), strict=True)
        else:
            yield name.replace(*_MIXTRAL), tensor


def for_reloading(model_type: str, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """vLLM reloads gpt-oss's experts only one at a time."""
    for name, tensor in for_files(model_type, tensors):
        stack, _, part = name.rpartition(".")
        if model_type == "gpt_oss" and part in _GPT_OSS_EXPERTS:
            yield from ((f"{stack}.{index}.{_GPT_OSS_EXPERTS[part]}", own) for index, own in enumerate(tensor))
        else:
            yield name, tensor


def from_files(name: str, stored: Container[str], read: Callable[[str], Tensor]) -> Tensor | None:
    """Undoes `for_files`. Format 1 may also hold a multimodal model's language model alone, under its own names."""
    for own in (name, name.replace(*_MIXTRAL), name.replace(".language_model.", ".")):
        if own in stored:
            return read(own)
    experts = takewhile(lambda own: own and own[0] in stored, (_mixtral_names(name, index) for index in count()))
    stack = [torch.cat([read(part) for part in parts]) for parts in experts]
    return torch.stack(stack) if stack else None


def _mixtral_names(name: str, expert: int) -> list[str]:
    stack, _, fused = name.replace(*_MIXTRAL).rpartition(".")
    return [f"{stack}.{expert}.{part}.weight" for part in _MIXTRAL_EXPERTS.get(fused, ())]
