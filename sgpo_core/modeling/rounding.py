"""Rounds a stored model to bfloat16, one shard at a time."""

import json
from pathlib import Path
from typing import Any

from torch import Tensor

from sgpo_core.modeling.model import ModelSpec, outline, saved_buffers, saved_tensors
from sgpo_core.modeling.names import for_files
from sgpo_core.modeling.tensor_files import TensorReader, write_model


def write_in_bfloat16(source: Path, target: Path, trust_remote_code: bool) -> None:
    """Its weights and its config. What transformers keeps in float32, such as a router's bias, stays so."""
    model = outline(ModelSpec(str(source), trust_remote_code=trust_remote_code))
    strict = model._keep_in_fp32_modules_strict or ()
    delicate = [own for own in saved_tensors(model) if any(part in own[0] for part in strict)]
    kept = {name for name, _ in for_files(model.config.model_type, [*delicate, *saved_buffers(model)])}

    def rounded(name: str, tensor: Tensor) -> Tensor:
        return tensor if name in kept or not tensor.is_floating_point() else tensor.bfloat16()

    write_model(target, ((name, rounded(name, tensor)) for name, tensor in TensorReader(source, "model").items()))
    config = json.loads((source / "config.json").read_bytes(), object_hook=_in_bfloat16)
    (target / "config.json").write_text(json.dumps(config, indent=1))


def _in_bfloat16(config: dict[str, Any]) -> dict[str, Any]:
    return config | {"dtype": "bfloat16"} if "dtype" in config else config
