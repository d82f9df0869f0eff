"""Which ways of dividing the learner can work. It needs no torch, so that a run and an estimate refuse alike."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from sgpo_core.config.architectures import packing_obstacle, text_part

# Their layers have separate projections, and nothing between them that mixes heads.
TENSOR_FAMILIES = ("gemma3_text", "llama", "mistral", "qwen2", "qwen3", "smollm3")
EXPERT_FAMILIES = ("mixtral", "qwen3_moe")


class Degrees(NamedTuple):
    sequence_parallel: int = 1
    train_tensor_parallel: int = 1
    expert_parallel: int = 1

    @property
    def used(self) -> list[str]:
        return [f"resources.{name} = {degree}" for name, degree in zip(self._fields, self, strict=True) if degree > 1]

    @property
    def conflict(self) -> str | None:
        if self.train_tensor_parallel > 1 and len(self.used) > 1:
            return f"{' and '.join(self.used)} cannot be combined, since DeepSpeed's tensor parallelism works alone"
        return None

    def obstacle(self, learners: int) -> str | None:
        """Whatever the model."""
        if self.conflict:
            return self.conflict
        for name, degree in zip(self._fields, self, strict=True):
            if learners % degree:
                return f"resources.{name} = {degree} must divide the number of devices that train, which is {learners}"
        return None


class Divisible(NamedTuple):
    """What a model and its training allow."""

    family: str = ""
    unpacked: str | None = None
    heads: int = 0
    kv_heads: int = 0
    inner: int = 0
    experts: int = 0
    adapters: bool = False
    separate_critic: bool = False

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "Divisible":
        text = text_part(config)
        heads = text.get("num_attention_heads") or text.get("n_head") or 0
        sizes = heads, text.get("num_key_value_heads") or heads, text.get("intermediate_size") or 0
        experts = text.get("num_local_experts") or text.get("num_experts") or 0
        return cls(str(config.get("model_type")), packing_obstacle(config), *sizes, experts)

    def obstacle(self, degrees: Degrees) -> str | None:
        sequence, tensor, expert = degrees
        if degrees.conflict:
            return degrees.conflict
        if degrees.used and (reason := self.unpacked and f"this model cannot be packed: {self.unpacked}"):
            return f"{degrees.used[0]} cannot work, as {reason}"
        if degrees.used and self.separate_critic:
            return f"{degrees.used[0]} cannot be combined with train.critic. PPO's own value head works with it"
        if tensor * expert > 1 and self.adapters:
            return f"{degrees.used[-1]} cannot be combined with LoRA. resources.zero_stage = 3 can"
        if self.heads % sequence:
            return f"resources.sequence_parallel = {sequence} must divide the model's {self.heads} attention heads"
        if tensor > 1 and self.family not in TENSOR_FAMILIES:
            return f"resources.train_tensor_parallel serves {', '.join(TENSOR_FAMILIES)}, not {self.family}"
        if self.kv_heads % tensor or self.inner % tensor:
            sizes = f"{self.kv_heads} key and value heads, and its feed-forward width of {self.inner}"
            return f"resources.train_tensor_parallel = {tensor} must divide the model's {sizes}"
        if expert > 1 and self.family not in EXPERT_FAMILIES:
            return f"resources.expert_parallel serves {' and '.join(EXPERT_FAMILIES)}, not {self.family}"
        if self.experts % expert:
            return f"resources.expert_parallel = {expert} must divide the model's {self.experts} experts"
        return None
