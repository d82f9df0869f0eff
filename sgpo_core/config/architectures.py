"""Which architectures the packed paths serve. It needs no torch, so that a run can say so before it starts."""

from collections.abc import Mapping
from typing import Any

# Each is tested against transformers' own forward pass. Others may cap or scale logits, or mix tokens outside
# attention, which packing would get wrong without a sign.
PACKED = (
    *("gemma3_text", "glm4_moe", "gpt2", "llama", "mistral", "mixtral"),
    *("olmo3", "phi3", "qwen2", "qwen3", "qwen3_moe", "smollm3"),
)
_GEMMA_OPTIONS = ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention")


def text_part(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """A multimodal model's language model has a config of its own."""
    return config.get("text_config") or config


def packing_obstacle(config: Mapping[str, Any]) -> str | None:
    """Why this model must take the plain, padded path, if it must."""
    text = text_part(config)
    if config.get("auto_map"):
        return "its code is not transformers' own"
    if text.get("model_type") not in PACKED or (text is not config and config.get("model_type") != "gemma3"):
        return f"the packed paths serve {', '.join(PACKED)}, not {config.get('model_type')}"
    if option := next(filter(text.get, _GEMMA_OPTIONS), None):
        return f"it sets {option}"
    rope = text.get("rope_parameters") or text.get("rope_scaling") or {}
    # Each kind of layer may have its own.
    for own in (rope, *(part for part in rope.values() if isinstance(part, Mapping))):
        if (kind := own.get("rope_type", own.get("type"))) in ("dynamic", "longrope"):
            return f"{kind} rotary scaling depends on the longest sequence in a batch"
    return None
