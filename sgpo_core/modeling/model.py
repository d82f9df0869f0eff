"""Loads a transformers model, and runs its layers on packed tokens."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedModel
from transformers.utils import logging as transformers_logging

from sgpo_core.config.architectures import packing_obstacle
from sgpo_core.errors import InputError
from sgpo_core.modeling.attention import IMPLEMENTATION, Attention

NamedTensors = Iterable[tuple[str, Tensor]]

_STORED_TYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}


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
    _dequantise(config, spec.folder)
    options = {"config": config, "dtype": dtype or spec.dtype, "attn_implementation": attention}
    return _for_text(load_whole(_class_for(config), "model", spec, **options))


def _dequantise(config: Any, folder: str) -> None:
    """transformers does so unasked only where it has no kernels, and quantised weights cannot be trained."""
    for part in (config, config.get_text_config()):
        if quantisation := getattr(part, "quantization_config", None):
            if (method := quantisation.get("quant_method")) not in ("fp8", "mxfp4", "compressed-tensors"):
                raise InputError(f"The model in {folder} is quantised with {method}. Use the unquantised model.")
            quantisation["dequantize"] = True


def mapped_model(spec: ModelSpec) -> PreTrainedModel:
    """On the host and in its files' own type if they have just one. Its weights then stay there until they are read."""
    stored = set()
    # A config may name another type than its files have.
    for file in Path(spec.folder).glob("*.safetensors"):
        with safe_open(file, "pt") as tensors:
            stored |= {tensors.get_slice(name).get_dtype() for name in tensors.keys()}  # noqa: SIM118
    return load_model(replace(spec, device="cpu"), _STORED_TYPES.get(stored.pop()) if len(stored) == 1 else None)


def outline(spec: ModelSpec) -> PreTrainedModel:
    """The model on the meta device, with names and shapes but no values."""
    config = AutoConfig.from_pretrained(spec.folder, trust_remote_code=spec.trust_remote_code)
    with torch.device("meta"):
        return _for_text(_class_for(config).from_config(config, trust_remote_code=spec.trust_remote_code))


def _class_for(config: Any) -> Any:
    """A multimodal model stays whole, so that it keeps the names which its config promises."""
    is_multimodal = (
        config.get_text_config() is not config and type(config) in AutoModelForImageTextToText._model_mapping
    )
    return AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM


def _for_text(model: PreTrainedModel) -> PreTrainedModel:
    model.requires_grad_(False)
    for _, parameter in text_parameters(model):
        parameter.requires_grad_(True)
    return model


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


def text_body(model: PreTrainedModel) -> nn.Module:
    """The embeddings and layers that text passes through."""
    return model.base_model if model.config.get_text_config() is model.config else model.get_decoder()


def text_parameters(model: PreTrainedModel) -> Iterator[tuple[str, nn.Parameter]]:
    """All but those of a multimodal model's encoders, which are never trained or sent to a sampler."""
    encoders = set(model.base_model.parameters()) - set(text_body(model).parameters())
    return ((name, parameter) for name, parameter in model.named_parameters() if parameter not in encoders)


def saved_tensors(model: nn.Module) -> NamedTensors:
    return chain(((name, parameter.detach()) for name, parameter in model.named_parameters()), saved_buffers(model))


def saved_buffers(model: nn.Module) -> NamedTensors:
    """Those that a checkpoint holds beside the parameters, such as a router's bias. Training never changes them."""
    for prefix, module in model.named_modules():
        for name, buffer in module.named_buffers(prefix, recurse=False):
            if name.rpartition(".")[2] not in module._non_persistent_buffers_set:
                yield name.replace(".base_layer.", "."), buffer


def is_packed(model: PreTrainedModel) -> bool:
    return bool(model.config.get_text_config()._attn_implementation == IMPLEMENTATION)


def output_head(model: PreTrainedModel) -> nn.Linear:
    head = model.get_output_embeddings()
    assert isinstance(head, nn.Linear)
    return head


def run_layers(model: PreTrainedModel, tokens: Tensor, positions: Tensor, attention: Attention) -> Tensor:
    """[tokens] in, [tokens, width] out."""
    inputs = {"input_ids": tokens[None], "position_ids": positions[None]}
    output = text_body(model)(**inputs, use_cache=False, packed_attention=attention)
    hidden: Tensor = output.last_hidden_state.squeeze(0)
    return hidden
