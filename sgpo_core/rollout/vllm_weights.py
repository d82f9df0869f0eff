"""Replaces the weights in a vLLM worker, and reads them back."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_tp_group

from sgpo_core.modeling.model import NamedTensors
from sgpo_core.rollout.checksums import Checksums, bit_sum


def converted(weights: NamedTensors, dtype: torch.dtype, sent: Checksums) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in weights:
        tensor = tensor.detach().to(dtype)
        sent.add(name, tensor)
        yield name, tensor


def repack_tied_head(model: Any) -> None:
    """On a CPU the head computes from a packed copy, which a reload leaves stale when it shares the embeddings."""
    head = model.lm_head
    if head.weight.numel():
        head.quant_method.process_weights_after_loading(head)


@torch.no_grad()
def read_back(model: Any) -> Checksums:
    # A tied weight is read once, through the head, which comes last.
    owners = {
        id(parameter): (f"{prefix}.{name}", module, parameter)
        for prefix, module in model.named_modules()
        for name, parameter in module.named_parameters(recurse=False)
    }
    own = {name: bit_sum(_in_use(name, module, parameter)) for name, module, parameter in owners.values()}
    replica = get_tp_group()
    shards: list[Any] = [own] * replica.world_size
    if replica.world_size > 1:
        torch.distributed.all_gather_object(shards, own, group=replica.cpu_group)
    checksums = Checksums()
    for name in own:
        sums = [shard[name] for shard in shards]
        # Norms and some biases are copied to every rank, where other tensors are split.
        checksums.add_sum(name, sums[0] if len(set(sums)) == 1 else sum(sums))
    return checksums


def _in_use(name: str, module: Any, parameter: Tensor) -> Tensor:
    """On a CPU the only copy that counts is a packed one, which a product with the identity reveals."""
    if not (name.endswith(".weight") and hasattr(module, "cpu_linear")):
        return parameter
    width = getattr(module, "input_size_per_partition", None) or parameter.shape[1]
    weight: Tensor = module.cpu_linear(torch.eye(width, dtype=parameter.dtype), parameter, None)
    return weight
