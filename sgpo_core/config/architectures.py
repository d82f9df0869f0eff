"""Which architectures the packed paths serve. It needs no torch, so that a run can say so before it starts."""

from collections.abc import Mapping
from typing import Any

# Each is tested against transformers' own forward pass. Others may cap or scale logits, or mix tokens outside
# attention, which packing would get wrong without a sign.
PACKED = ("gpt2", "llama", "mistral", "qwen2", "qwen3")


def packing_obstacle(config: Mapping[str, Any]) -> str | None:
    """Why this model must take the plain, padded path, if it must."""
    if config.get("model_type") not in PACKED or config.get("auto_map"):
        return f"the packed paths serve transformers' own {', '.join(PACKED)}, not {config.get('model_type')}"
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if (kind := rope.get("rope_type", rope.get("type"))) in ("dynamic", "longrope"):
        return f"{kind} rotary scaling depends on the longest sequence in a batch"
    return None
