"""Loads a transformers model, and runs its layers on packed tokens."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel
from transformers.utils import logging as transformers_logging

from sgpo_core.config.architectures import packing_obstacle
from sgpo_core.errors import InputError
from sgpo_core.modeling.attention import IMPLEMENTATION, Attention

NamedTensors = Iterable[tuple[str, Tensor]]


@dataclass(frozen=True)
class ModelSpec:
    folder: str
    device: str = "cpu"
    precision: str = "float32"
    """The type that products are computed in. Trained weights are float32 whatever it is."""
    trust_remote_code: bool = False

    @property
    def dtype(self) -> torch.dtype:
        return {"float32": torch.float32, "bfloat16": torch.bfloat16}[self.precision]


def load_model(spec: ModelSpec, dtype: torch.dtype | None = None) -> PreTrainedModel:
    """Without dropout, and set up for packed tokens where the architecture allows."""
    config = AutoConfig.from_pretrained(spec.folder, trust_remote_code=spec.trust_remote_code)
    attention = None if packing_obstacle(config.to_dict()) else IMPLEMENTATION
    return load_whole(AutoModelForCausalLM, "model", spec, dtype=dtype or spec.dtype, attn_implementation=attention)


def load_whole(kind: Any, called: str, spec: ModelSpec, **options: Any) -> PreTrainedModel:
    """Refuses a folder that lacks weights, which transformers would make up."""
    transformers_logging.disable_progress_bar()
    model, report = kind.from_pretrained(
        spec.folder, trust_remote_code=spec.trust_remote_code, use_safetensors=True, output_loading_info=True, **options
    )
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"The {called} in {spec.folder} has no weights for {', '.join(missing[:5])}.")
    ready: PreTrainedModel = model.to(spec.device).eval()
    return ready


def saved_buffers(model: nn.Module) -> NamedTensors:
    """Those that a checkpoint holds beside the parameters, such as a router's bias. Training never changes them."""
    for prefix, module in model.named_modules():
        for name, buffer in module.named_buffers(prefix, recurse=False):
            if name.rpartition(".")[2] not in module._non_persistent_buffers_set:
                yield name.replace(".base_layer.", "."), buffer


def is_packed(model: PreTrainedModel) -> bool:
    return bool(model.config._attn_implementation == IMPLEMENTATION)


def output_head(model: PreTrainedModel) -> nn.Linear:
    head = model.get_output_embeddings()
    assert isinstance(head, nn.Linear)
    return head


def run_layers(body: nn.Module, tokens: Tensor, positions: Tensor, attention: Attention) -> Tensor:
    """[tokens] in, [tokens, width] out."""
    output = body(input_ids=tokens[None], position_ids=positions[None], use_cache=False, packed_attention=attention)
    hidden: Tensor = output.last_hidden_state.squeeze(0)
    return hidden
