"""A model's dimensions and counts, from its config.json. The common families need neither torch nor transformers."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from math import log2, pow
from typing import Any

from sgpo_core.config.architectures import packing_obstacle, text_part
from sgpo_core.config.parallelism import Divisible
from sgpo_core.cost.shape import Shape, read_shape
from sgpo_core.errors import InputError

_QUERY_AND_KEY_NORMS = ("gemma3", "gemma4", "olmo2", "olmo3", "qwen3")
_NORMS_BEFORE_AND_AFTER = ("gemma2", "gemma3", "gemma4")
_COUNTED = ("gpt2", "llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe")


@dataclass(frozen=True)
class Architecture(Shape):
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    inner: int
    """The feed-forward width that one token meets in a layer."""
    gated: bool
    experts: int = 0
    active_experts: int = 0
    expert_parameters: int = 0
    divisible: Divisible = field(default_factory=Divisible)
    is_packed: bool = True
    """Otherwise it takes the padded path, which has no drafts."""

    @property
    def kv_elements(self) -> int:
        """Cached for each token."""
        return 2 * self.layers * self.kv_heads * self.head_dim

    def layer_activations(self, element_bytes: int, fused: bool = False) -> tuple[int, int]:
        """Bytes that a layer keeps per token for its backward pass: those as wide as the model, and the others."""
        family, queries_and_keys = self.divisible.family, (self.heads + self.kv_heads) * self.head_dim
        attention = 2 * queries_and_keys * element_bytes
        if fused:
            return 6 * self.width * element_bytes, attention + (4 if self.gated else 2) * self.inner * element_bytes
        # A norm keeps its input and the normalised values in float32, whatever the type of its output.
        norm = 8 + element_bytes
        norms = 4 if family.startswith(_NORMS_BEFORE_AND_AFTER) else 2
        attention += queries_and_keys * norm * family.startswith(_QUERY_AND_KEY_NORMS)
        # GPT-2's activation is written out as several operators, and each keeps its input.
        return norms * norm * self.width, attention + (4 if self.gated else 5) * self.inner * element_bytes

    def adapter_parameters(self, rank: int) -> int:
        """LoRA on every linear layer but the head. Experts get none."""
        attention = 4 * self.width + 2 * (self.heads + self.kv_heads) * self.head_dim
        feed_forward = 0 if self.experts else (3 if self.gated else 2) * (self.width + self.inner)
        return self.layers * rank * (attention + feed_forward)

    def forward(self, tokens: float, pairs: float, logits: float) -> float:
        """FLOPs."""
        return tokens * self.per_token + pairs * self.per_pair + logits * self.per_logit

    def depth(self, length: float) -> float:
        """Of a forward pass: in each layer, one reduction over the width and one over the sequence."""
        return self.layers * (log2(self.width) + log2(max(length, 1)))

    def weights_read(self, rows: float) -> float:
        """By one decoding step. An expert is read only if some row is routed to it."""
        share = self.active_experts / self.experts if self.experts else 1
        further = self.expert_parameters * (1 - pow(1 - share, max(rows, 1)) - share)
        return (self.per_token + self.per_logit) / 2 + further


def read_architecture(config: Mapping[str, Any], folder: str = "", trust_remote_code: bool = False) -> Architecture:
    """`folder` holds the config. It is needed only for a family that transformers must count."""
    architecture = replace(
        _count(text_part(config)), divisible=Divisible.of(config), is_packed=not packing_obstacle(config)
    )
    if config.get("model_type") in _COUNTED and not config.get("auto_map"):
        return architecture
    try:
        shape = asdict(read_shape(folder, trust_remote_code))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"Cannot build the model of {folder}/config.json: {error}") from error
    return replace(architecture, **shape, expert_parameters=min(architecture.expert_parameters, shape["parameters"]))


def _size(config: Mapping[str, Any], *names: str, default: int | None = None) -> int:
    """Families have their own names for the same size."""
    for name in names:
        if value := config.get(name):
            if type(value) is not int or value < 0:
                raise InputError(f"The model's config.json has {name} = {value!r}, which is not a count.")
            return value
    if default is None:
        raise InputError(f"The model's config.json has no {names[0]}, which an estimate needs.")
    return default


def _count(config: Mapping[str, Any]) -> Architecture:
    family, size = str(config.get("model_type")), partial(_size, config)
    gated, qwen3 = family != "gpt2", family.startswith("qwen3")
    layers, width = size("num_hidden_layers", "n_layer", "n_layers"), size("hidden_size", "n_embd", "d_model")
    heads, vocabulary = size("num_attention_heads", "n_head", "n_heads"), size("vocab_size")
    kv_heads = size("num_key_value_heads", default=heads)
    head_dim = size("head_dim", default=128 if family == "qwen3" else max(1, width // heads))
    inner = size("intermediate_size", "n_inner", default=None if gated and family in _COUNTED else 4 * width)
    projected = (heads + 2 * kv_heads) * head_dim
    attention, per_inner = width * (projected + heads * head_dim), (3 if gated else 2) * width

    experts = size("num_local_experts", "num_experts", "n_routed_experts", default=0)
    active = size("num_experts_per_tok", default=min(2, experts))
    expert_inner = size("moe_intermediate_size", default=inner)
    shared_inner = size("shared_expert_intermediate_size", default=0)
    every, dense_layers = size("decoder_sparse_step", default=1), config.get("mlp_only_layers") or ()
    sparse = sum(layer not in dense_layers for layer in range(every - 1, layers, every)) if experts else 0
    routing = sparse * width * (experts + bool(shared_inner))
    met = (layers - sparse) * inner + sparse * (active * expert_inner + shared_inner)
    multiplied = layers * attention + routing + per_inner * met
    expert = sparse * per_inner * expert_inner

    vectors = 2 * width + (2 * head_dim if qwen3 else 0)
    embeddings = vocabulary * width * (1 if config.get("tie_word_embeddings", not gated) else 2) + width
    if family.startswith("qwen2") and config.get("qkv_bias", True):
        vectors += projected
    if config.get("attention_bias"):
        vectors += projected + width
    if config.get("mlp_bias"):
        vectors += 2 * inner + width
    if not gated:
        vectors += projected + inner + 4 * width
        embeddings += (size("n_positions", default=1024) + 1) * width
    parameters = multiplied + expert * (experts - active) + layers * vectors + embeddings
    shape = parameters, 2 * multiplied, 4 * layers * heads * head_dim, 2 * vocabulary * width
    dimensions = layers, width, heads, kv_heads, head_dim, vocabulary, met // layers
    return Architecture(*shape, *dimensions, gated, experts, active, expert * experts)
