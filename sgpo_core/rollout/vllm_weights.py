"""Replaces the weights in a vLLM worker, and reads them back. These functions run on every worker of a replica."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.linear import QKVParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from sgpo_core.errors import SgpoError
from sgpo_core.modeling.adapter_files import read_adapter
from sgpo_core.modeling.model import ModelSpec, NamedTensors, mapped_model, text_parameters
from sgpo_core.modeling.names import for_reloading
from sgpo_core.rollout.checksums import Checksum, Reading, by_layer, checksum, read, recorded, verify
from sgpo_core.rollout.vllm_logs import without_warning

# A parameter to vLLM, but a buffer to transformers, so no sync sends it.
_UNTRAINED = "e_score_correction_bias"
_RELOADING = "vllm.model_executor.model_loader.reload"


def load_weights(worker: Any, weights: NamedTensors | None) -> None:
    """Raises unless the worker then holds these values. None brings back those that it started with."""
    sent: dict[str, Checksum] = {}
    dtype = worker.model_config.dtype
    rounded = ((name, tensor.detach().to(dtype)) for name, tensor in weights or ())
    named = for_reloading(worker.model_config.hf_config.model_type, recorded(rounded, sent))
    # vLLM says these of tensors that no sync needs to send. The checksums find what is really missing.
    with (
        without_warning(f"{_RELOADING}.layerwise", "Failed to load weights"),
        without_warning(f"{_RELOADING}.inplace", "Following weights were not loaded"),
    ):
        worker.reload_weights(weights_iterator=None if weights is None else named)
    if worker.device.type == "cpu":
        _repack(worker.get_model())
    if weights is not None:
        trained = (pair for pair in _weights(worker.get_model()) if not pair[0].endswith(_UNTRAINED))
        verify(by_layer(read(sent.items())), by_layer(_read_back(worker, trained)))


def has_untrained_weights(worker: Any) -> bool:
    return any(name.endswith(_UNTRAINED) for name, _ in worker.get_model().named_parameters())


def verify_adapter(worker: Any, folder: Path) -> None:
    """vLLM skips, without an error, the matrices that it finds no layer for."""
    layers = read_adapter(folder, worker.model_config.dtype)
    sent = ((name, checksum(matrix)) for name, *matrices in layers for matrix in matrices)
    verify(by_layer(read(sent)), by_layer(_read_back(worker, _adapter(worker.get_model()))))


def rehearse_sync(worker: Any) -> None:
    """Syncs the model that the worker started with. Every value must return to where vLLM's own loader put it."""
    config = worker.model_config
    try:
        before = _placed(worker)
        model = mapped_model(ModelSpec(config.model, trust_remote_code=config.trust_remote_code))
        # Other values go first, or a tensor that is never reloaded would pass.
        for factor in (1.1, 1):
            load_weights(
                worker, ((n, p.detach().to(worker.device, config.dtype) * factor) for n, p in text_parameters(model))
            )
        verify(before, _placed(worker))
    except Exception as error:
        raise SgpoError(
            f"vLLM cannot take new weights for {config.model}, so it cannot sample for training. Set "
            'resources.sampler="torch" and no resources.server, or serve the model unquantised. '
            f"The cause: {error if isinstance(error, SgpoError) else repr(error)}"
        ) from error


def _placed(worker: Any) -> dict[str, list[Reading]]:
    placed: dict[str, list[Reading]] = {}
    for name, part in _read_back(worker, _weights(worker.get_model())):
        placed.setdefault(name, []).append(part)
    return placed


@torch.no_grad()
def _read_back(worker: Any, tensors: NamedTensors) -> list[tuple[str, Reading]]:
    # vLLM keeps a few tensors in float32, whatever the model's type.
    own = read((name, checksum(tensor, worker.model_config.dtype)) for name, tensor in tensors)
    replica = get_tp_group()
    shards: list[Any] = [own] * replica.world_size
    if replica.world_size > 1:
        torch.distributed.all_gather_object(shards, own, group=replica.cpu_group)
    # Some tensors are split over the ranks, and others are copied to several. Copies count once.
    return list(dict.fromkeys(part for shard in shards for part in shard))


def _weights(model: Any) -> Iterator[tuple[str, Tensor]]:
    # A tied weight is read once, through the head, which comes last.
    owners = {
        id(parameter): (f"{prefix}.{name}", module, parameter)
        for prefix, module in model.named_modules()
        for name, parameter in module.named_parameters(recurse=False)
    }
    for name, module, parameter in owners.values():
        weight = _in_use(name, module, parameter)
        if isinstance(module, QKVParallelLinear):
            # Where ranks outnumber the key heads, they share keys and values but not queries.
            yield from zip(
                (f"{name}.{part}" for part in "qkv"), weight.split(module.output_partition_sizes), strict=True
            )
        else:
            yield name, weight


def _adapter(model: Any) -> Iterator[tuple[str, Tensor]]:
    for name, module in model.named_modules():
        if isinstance(downs := vars(module).get("lora_a_stacked"), tuple):
            # The parts of a fused layer may hold copies of one first matrix.
            for part, (down, up) in enumerate(zip(downs, module.lora_b_stacked, strict=True)):
                yield from ((f"{name}.down", down[0]), (f"{name}.up{part}", up[0]))


def _in_use(name: str, module: Any, parameter: Tensor) -> Tensor:
    """On a CPU the only copy that counts may be a packed one, which a product with the identity reveals."""
    if not (name.endswith(".weight") and getattr(module, "cpu_linear", None)) or parameter.dim() > 2:
        return parameter
    sizes = (getattr(module, size, None) for size in ("input_size_per_partition", "input_size"))
    width = next(filter(None, sizes), None) or parameter.shape[1]
    transposed: Tensor = module.cpu_linear(torch.eye(width, dtype=parameter.dtype), parameter, None)
    return transposed.T


def _repack(model: Any) -> None:
    """A CPU computes from packed weights. A reload packs neither the experts, nor a head that is the embeddings."""
    for module in model.modules():
        if isinstance(module, ParallelLMHead) and module.weight.numel():
            module.quant_method.process_weights_after_loading(module)
        elif "w13_weight" in module._parameters:
            module.quant_method.moe_kernel.fused_experts.process_weights_after_loading(module)
