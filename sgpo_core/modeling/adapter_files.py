"""A LoRA adapter as a folder in peft's format, which peft and vLLM both load."""

import json
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from sgpo_core.errors import InputError
from sgpo_core.modeling.model import NamedTensors
from sgpo_core.modeling.tensor_files import write_file

_CONFIG, _TENSORS, _PREFIX = "adapter_config.json", "adapter_model.safetensors", "base_model.model."
_DOWN, _UP = ".lora_A.weight", ".lora_B.weight"


def write_adapter(folder: Path, matrices: NamedTensors, alpha: float, base_name: str = "") -> None:
    """`matrices` go by their names in a model that peft has adapted."""
    tensors = {_PREFIX + name.replace(".default.", "."): matrix.cpu().contiguous() for name, matrix in matrices}
    ranks = {_layer(name): len(matrix) for name, matrix in tensors.items() if name.endswith(_DOWN)}
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": base_name or None}
    shape = {"r": max(ranks.values()), "lora_alpha": alpha, "target_modules": list(ranks)}
    folder.mkdir(exist_ok=True)
    write_file(folder / _TENSORS, tensors)
    (folder / _CONFIG).write_text(json.dumps(config | shape, indent=1))


def read_adapter(folder: Path, dtype: torch.dtype) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Each layer's name and its two matrices. The second includes the scale, rounded as vLLM rounds it."""
    if not (folder / _CONFIG).is_file():
        raise InputError(f"The sampler sees no adapter in {folder}. The store must be on a disk that it shares.")
    config, tensors = json.loads((folder / _CONFIG).read_text()), load_file(folder / _TENSORS)
    variant = any(config.get(option) for option in ("use_rslora", "rank_pattern", "alpha_pattern"))
    if variant or not all(name.endswith((_DOWN, _UP)) for name in tensors):
        raise InputError(f"The adapter in {folder} is not plain LoRA. Merge it into its model first.")
    for name, down in tensors.items():
        if name.endswith(_DOWN):
            up = tensors[name.replace(_DOWN, _UP)].to(dtype) * (config["lora_alpha"] / config["r"])
            yield _layer(name), down.to(dtype), up


def _layer(name: str) -> str:
    return name.removeprefix(_PREFIX).removesuffix(_DOWN)
