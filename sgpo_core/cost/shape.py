"""What one token costs in a model, from its configuration alone."""

from dataclasses import dataclass
from typing import Any

from sgpo_core.cost.work import Work


@dataclass(frozen=True)
class Shape:
    parameters: int
    per_token: int
    """FLOPs of the layers' matrix products."""
    per_pair: int
    """FLOPs of one query attending to one key, in all layers and heads."""
    per_logit: int

    def flops(self, work: Work) -> int:
        return work.tokens * self.per_token + work.pairs * self.per_pair + work.logits * self.per_logit


def read_shape(folder: str, trust_remote_code: bool = False) -> Shape:
    """Builds the model on the meta device, so every architecture that transformers knows is counted as it is."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    with torch.device("meta"):
        model: Any = AutoModelForCausalLM.from_config(config, trust_remote_code=trust_remote_code)
    config, head = model.config.get_text_config(), model.get_output_embeddings()
    multiplied, chosen = 0, getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None)
    # Text never meets a multimodal model's encoders.
    for module in (model if config is model.config else model.get_decoder()).modules():
        if module is head or isinstance(module, torch.nn.Embedding):
            continue
        for weight in module.parameters(recurse=False):
            if weight.ndim == 2:
                multiplied += weight.numel()
            elif weight.ndim == 3:  # A stack of experts, of which a token meets a few.
                multiplied += weight[0].numel() * (chosen or len(weight))
    layers = getattr(config, "per_layer_config", None) or [config] * config.num_hidden_layers
    return Shape(
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        per_token=2 * multiplied,
        per_pair=4 * sum(_query_width(layers[index]) for index in range(config.num_hidden_layers)),
        per_logit=2 * head.weight.numel(),
    )


def _query_width(layer: Any) -> int:
    heads: int = getattr(layer, "num_attention_heads", 0)
    return heads and heads * (getattr(layer, "head_dim", None) or layer.hidden_size // heads)
