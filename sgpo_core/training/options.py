"""What a learner needs to know. Plain dataclasses, since a GPU host need not have pydantic."""

from dataclasses import dataclass
from math import cos, pi

ADAPTER = "adapter"
"""The folder, within a saved state, of its LoRA adapter."""


@dataclass(frozen=True)
class UpdateOptions:
    """All that decides the update. Each field is described by the setting of the same name."""

    lr: float
    max_tokens: int
    start: str | None = None
    """The folder of the weights to begin with, and of the KL term's reference. None is the base model."""
    seed: int = 0
    temperature: float = 1.0
    objective: str = "dapo"
    warmup_steps: int = 0
    lr_schedule: str = "constant"
    min_lr_ratio: float = 0.0
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0
    clip_low: float | None = None
    clip_high: float | None = None
    second_moment: float | None = None
    importance_cap: float = 2.0
    updates_per_batch: int = 1
    mini_batches: int = 1
    kl: float = 0.0
    entropy: float = 0.0
    teacher: str | None = None
    """Its folder, if the learner is to hold it."""
    teacher_weight: float = 0.0
    lora_rank: int | None = None
    lora_alpha: float = 32.0
    critic: str | None = None
    """The folder of a separate critic; with None, PPO puts a value head on the policy."""
    critic_lr: float | None = None
    gae_lambda: float = 0.95
    value_weight: float = 0.5
    value_clip: float = 0.2

    def lr_at(self, step: int, progress: float) -> float:
        """Steps count from 1. `progress` is the share of the run that came before this one."""
        left = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + cos(pi * progress)) / 2}[self.lr_schedule]
        return self.lr * min(1.0, step / max(1, self.warmup_steps)) * (left + (1 - left) * self.min_lr_ratio)


@dataclass(frozen=True)
class MemoryOptions:
    """How the update is computed, and fitted into memory. None of it changes the result."""

    micro_batch_tokens: int = 1024
    activation_checkpointing: bool = False
    zero_stage: int = 2
    offload: bool = False
    sequence_parallel: int = 1
    tensor_parallel: int = 1
    expert_parallel: int = 1
    compile: bool = False
    spend_spare_memory: bool = False
    """Under activation checkpointing, layers keep their activations as far as a GPU is measured to have room."""
