"""Where and how a run computes and saves. None of this is part of a cache key."""

from typing import Literal

from pydantic import Field, JsonValue, NonNegativeInt, PositiveInt, field_validator

from sgpo_core.config.section import Section

_SET_BY_SGPO = {
    "model",
    "dtype",
    "trust_remote_code",
    "tensor_parallel_size",
    "distributed_executor_backend",
    "skip_tokenizer_init",
    "logprobs_mode",
    "generation_config",
}


class ResourceSettings(Section):
    gpus: NonNegativeInt | tuple[NonNegativeInt, ...] | None = None
    """How many GPUs, or which (`[0, 1]`). 0 is the CPU; unset takes all that are visible."""
    cpu_ranks: PositiveInt = 1
    """Worker processes when there is no GPU, for trying a cluster's engines on one machine."""
    sampler: Literal["torch", "vllm"] | None = None
    """Unset: vLLM on GPUs if it is installed, else torch."""
    learner: Literal["torch", "deepspeed"] | None = None
    """Unset: DeepSpeed on several devices, else torch."""
    precision: Literal["float32", "bfloat16"] | None = None
    """The type of the products; trained weights are always float32. Unset: bfloat16 on CUDA."""
    tensor_parallel: PositiveInt = 1
    """GPUs for each vLLM replica."""
    vllm: dict[str, JsonValue] = Field(default_factory=dict)
    """Further arguments for vLLM's `LLM`, such as `gpu_memory_utilization` or `speculative_config`."""
    zero_stage: Literal[1, 2, 3] = 2
    """What DeepSpeed splits over ranks: optimizer state (1), gradients too (2), weights too (3)."""
    offload: bool = False
    """Keep DeepSpeed's optimizer state in host memory."""
    activation_checkpointing: bool | None = None
    """Recompute each layer in the backward pass. Unset: on CUDA."""
    micro_batch_tokens: PositiveInt | None = None
    """Distinct tokens in one forward pass of the learner. Unset: 16,384 on CUDA, else 640."""
    max_samples: PositiveInt = 256
    """Samples that the torch sampler decodes at once."""
    shard_problems: PositiveInt = 256
    """Problems per replica in one shard of samples, which is the most that a crash loses."""
    grading_workers: PositiveInt | None = None
    """Grading processes. Unset: chosen from the cores."""

    @field_validator("gpus")
    @classmethod
    def _distinct(cls, gpus: int | tuple[int, ...] | None) -> int | tuple[int, ...] | None:
        if isinstance(gpus, tuple) and len(set(gpus)) < len(gpus):
            raise ValueError("names a GPU twice")
        return gpus

    @field_validator("vllm")
    @classmethod
    def _ours_to_pass(cls, options: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if secrets := options.keys() & {"hf_token", "api_key"}:
            raise ValueError(f"{min(secrets)} would be saved with the run; set HF_TOKEN in the environment instead")
        if fixed := options.keys() & _SET_BY_SGPO:
            raise ValueError(f"{min(fixed)} is set by sgpo")
        return options


class CheckpointSettings(Section):
    every_seconds: float = Field(default=900, ge=0)
    """Time between checkpoints within a phase, which is the most that a crash loses. 0 saves every step."""
    keep: Literal["epochs", "all"] = "epochs"
    """Keep each epoch's last weights and the newest optimizer state, or every phase's weights and state."""
