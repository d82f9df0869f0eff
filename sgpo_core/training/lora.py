"""LoRA through peft."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from sgpo_core.modeling.adapter_files import write_adapter
from sgpo_core.modeling.model import ModelSpec, outline, text_body
from sgpo_core.training.options import UpdateOptions

_ADAPTER = "default"


def add_adapters(model: PreTrainedModel, options: UpdateOptions) -> None:
    """Freezes the model, and gives each linear layer of its text body a float32 adapter. Stacked experts get none."""
    from peft import LoraConfig, inject_adapter_in_model

    assert options.lora_rank is not None
    layers = {module for module in text_body(model).modules() if isinstance(module, nn.Linear | Conv1D)}
    names = [name for name, module in model.named_modules() if module in layers]
    transposed = any(isinstance(layer, Conv1D) for layer in layers)
    config: Any = LoraConfig(r=options.lora_rank, target_modules=names, fan_in_fan_out=transposed)
    config.lora_alpha = options.lora_alpha
    # Every rank must start from the same adapters.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(options.seed)
        inject_adapter_in_model(config, model, _ADAPTER)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()


def with_adapter_merged(model: PreTrainedModel, folder: str) -> PreTrainedModel:
    from peft import PeftModel

    merged: PreTrainedModel = PeftModel.from_pretrained(model, folder, torch_device="cpu").merge_and_unload()
    return merged


def write_trial_adapter(folder: Path, spec: ModelSpec, rank: int) -> None:
    """One that has the shapes of a learner's, and no zeros, so that a sampler must take all of it."""
    model = outline(spec)
    with torch.device("meta"):
        add_adapters(model, options := UpdateOptions(lr=0, max_tokens=0, lora_rank=rank))
    random = torch.Generator().manual_seed(0)
    matrices = ((n, torch.rand(p.shape, generator=random)) for n, p in model.named_parameters() if p.requires_grad)
    write_adapter(folder, matrices, options.lora_alpha)


def merged_weights(
    model: PreTrainedModel, parameters: Iterable[tuple[str, nn.Parameter]], read: Callable[[nn.Parameter], Tensor]
) -> Iterator[tuple[str, Tensor]]:
    """These parameters under the plain model's names, with any adapters folded in."""
    for name, parameter in parameters:
        if ".lora_" in name:
            continue
        weight = read(parameter)
        if name.endswith(".base_layer.weight"):
            layer: Any = model.get_submodule(name.removesuffix(".base_layer.weight"))
            down, up = (read(side[_ADAPTER].weight).float() for side in (layer.lora_A, layer.lora_B))
            change = (up @ down * layer.scaling[_ADAPTER]).to(weight.device)
            weight = weight.float() + (change.T if layer.fan_in_fan_out else change)
        yield name.replace(".base_layer.", "."), weight
