"""LoRA through peft."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from sgpo_core.training.options import UpdateOptions

_ADAPTER = "default"


def add_adapters(model: PreTrainedModel, options: UpdateOptions) -> None:
    """Freezes the model, and gives every linear layer but the head a float32 adapter."""
    from peft import LoraConfig, inject_adapter_in_model

    assert options.lora_rank is not None
    transposed = any(type(module).__name__ == "Conv1D" for module in model.modules())
    config: Any = LoraConfig(r=options.lora_rank, target_modules="all-linear", fan_in_fan_out=transposed)
    config.lora_alpha = options.lora_alpha
    # Every rank must start from the same adapters.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(options.seed)
        inject_adapter_in_model(config, model, _ADAPTER)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()


def merged_weights(model: PreTrainedModel, read: Callable[[nn.Parameter], Tensor]) -> Iterator[tuple[str, Tensor]]:
    """The weights under the plain model's names, with any adapters folded in."""
    for name, parameter in model.named_parameters():
        if ".lora_" in name:
            continue
        weight = read(parameter)
        if name.endswith(".base_layer.weight"):
            layer: Any = model.get_submodule(name.removesuffix(".base_layer.weight"))
            down, up = (read(side[_ADAPTER].weight).float() for side in (layer.lora_A, layer.lora_B))
            change = (up @ down * layer.scaling[_ADAPTER]).to(weight.device)
            weight = weight.float() + (change.T if layer.fan_in_fan_out else change)
        yield name.replace(".base_layer.", "."), weight
