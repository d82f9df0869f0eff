"""Where and how a run computes and saves. Only `precision` and some of `vllm` are part of a key."""

import re
from math import gcd
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, JsonValue, NonNegativeInt, PositiveInt, field_validator, model_validator

from sgpo_core.config.defaults import CPU_LEARNER, CUDA_LEARNER, DRAFT_TOKENS, MAX_SAMPLES, LearnerDefaults
from sgpo_core.config.parallelism import Degrees
from sgpo_core.config.section import Section

_ADDRESS = re.compile(r"([\w.-]+|\[[0-9a-fA-F:]+\]):(\d+)")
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


def _plain_url(url: str) -> str:
    parts = urlsplit(url)
    if "@" in parts.netloc or parts.query:
        raise ValueError("would be saved with the run, so it may hold no credentials; set VLLM_API_KEY instead")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("must be a URL such as http://127.0.0.1:8000")
    return url.rstrip("/").removesuffix("/v1")


ServerUrl = Annotated[str, AfterValidator(_plain_url)]


class ResourceSettings(Section):
    gpus: NonNegativeInt | tuple[NonNegativeInt, ...] | None = None
    """How many GPUs of each node or of `resources.cluster`, or which (`[0, 1]`). 0 is the CPU; unset takes all."""
    cluster: str | None = None
    """A running Ray cluster, as HOST:PORT or `auto`. Unset: sgpo starts a private one where it needs processes."""
    cpu_ranks: PositiveInt = 1
    """Worker processes when there is no GPU, for trying a cluster's engines on one machine."""
    sampler: Literal["torch", "vllm"] | None = None
    """Unset: vLLM on GPUs if it is installed, else torch."""
    learner: Literal["torch", "deepspeed"] | None = None
    """Unset: DeepSpeed on several devices, else torch."""
    samplers: NonNegativeInt | None = None
    """Devices that only sample; on a CPU, further processes. Unset: none, or half with `train.max_staleness`."""
    server: ServerUrl | None = None
    """The URL of a vLLM server to sample on. Its API key is read from `VLLM_API_KEY`."""
    server_timeout_seconds: float = Field(default=1800, gt=0)
    """The longest wait for one answer of the server."""
    transfer: Literal["nccl", "files"] | None = None
    """How weights reach a separate sampler. Unset: by broadcast, over NCCL or gloo, wherever that reaches it."""
    precision: Literal["float32", "bfloat16"] | None = None
    """The type of the products; trained weights are always float32. Unset: bfloat16 on CUDA."""
    tensor_parallel: PositiveInt | None = None
    """GPUs for each vLLM replica. Unset: as `resources.max_tensor_parallel` allows."""
    max_tensor_parallel: PositiveInt = 1
    """The most GPUs for a replica. Their number divides this, the GPUs that sample and the key and value heads."""
    vllm: dict[str, JsonValue] = Field(default_factory=dict)
    """Further arguments for vLLM's `LLM`, such as `gpu_memory_utilization` or `speculative_config`."""
    zero_stage: Literal[1, 2, 3] = 2
    """What DeepSpeed splits over ranks: optimizer state (1), gradients too (2), weights too (3)."""
    sequence_parallel: PositiveInt = 1
    """Devices that divide the tokens of each micro-batch among them, for answers too long for one."""
    train_tensor_parallel: PositiveInt = 1
    """Devices that divide each of the learner's layers among them."""
    expert_parallel: PositiveInt = 1
    """Devices that divide the learner's experts among them."""
    offload: bool = False
    """Keep DeepSpeed's optimizer state in host memory."""
    activation_checkpointing: bool | None = None
    """Recompute each layer in the backward pass. Unset: on CUDA, in the layers that there is no room to keep."""
    compile: bool | None = None
    """Fuse the learner's norms, rotary embedding and gating with torch.compile. Unset: on CUDA with vLLM."""
    micro_batch_tokens: PositiveInt | None = None
    """Distinct tokens in one forward pass of the learner. Unset: 16,384 on CUDA, else 640."""
    max_samples: PositiveInt = MAX_SAMPLES
    """Samples that the torch sampler decodes, or a server is asked for, at once."""
    draft_tokens: NonNegativeInt | None = None
    """The most tokens that are drafted for one pass; 0 turns drafts off. Unset: 5, but 0 with vLLM on a CPU."""
    shard_problems: PositiveInt = 256
    """Problems per replica in one shard of samples. A crash loses the shards that are under way."""
    grading_workers: PositiveInt | None = None
    """Grading processes. Unset: chosen from the cores."""
    check_memory: bool = True
    """Refuse GPUs that training is estimated not to fit."""

    @property
    def degrees(self) -> Degrees:
        return Degrees(self.sequence_parallel, self.train_tensor_parallel, self.expert_parallel)

    def samplers_among(self, devices: int, asynchronous: bool) -> int:
        if self.samplers is not None or self.server or not asynchronous:
            return self.samplers or 0
        return devices // 2 - devices // 2 % (self.tensor_parallel or 1)

    def replica_size(self, vllm: bool, *counts: int) -> int:
        """Unless it is set, it divides all these counts."""
        return self.tensor_parallel or (gcd(self.max_tensor_parallel, *counts) if vllm else 1)

    def drafts_on(self, vllm_on_a_cpu: bool) -> int:
        if self.draft_tokens is not None:
            return self.draft_tokens
        return 0 if vllm_on_a_cpu or self.server or self.vllm.get("speculative_config") else DRAFT_TOKENS

    def learner_on(self, cuda: bool) -> LearnerDefaults:
        """The device's defaults, but for those that are set."""
        given = self.model_dump(include=set(LearnerDefaults._fields), exclude_none=True)
        return (CUDA_LEARNER if cuda else CPU_LEARNER)._replace(**given)

    @field_validator("gpus")
    @classmethod
    def _distinct(cls, gpus: int | tuple[int, ...] | None) -> int | tuple[int, ...] | None:
        if isinstance(gpus, tuple) and len(set(gpus)) < len(gpus):
            raise ValueError("names a GPU twice")
        return gpus

    @field_validator("cluster")
    @classmethod
    def _ray_address(cls, address: str | None) -> str | None:
        if address in (None, "auto") or ((found := _ADDRESS.fullmatch(address or "")) and int(found[2]) < 2**16):
            return address
        raise ValueError("must be auto, or the HOST:PORT that `ray start --address` takes, such as 10.0.0.1:6379")

    @model_validator(mode="after")
    def _samples_in_one_place(self) -> Self:
        sampling = self.changed("samplers", "sampler") + ["tensor_parallel"] * (self.replica_size(vllm=False) > 1)
        sampling += ["draft_tokens"] * bool(self.draft_tokens)
        if self.draft_tokens and self.vllm.get("speculative_config"):
            raise ValueError("vLLM drafts in one way only, so unset resources.draft_tokens or its speculative_config")
        if self.server and (unused := sampling or ["vllm"] * bool(self.vllm)):
            raise ValueError(f"resources.{unused[0]} does not apply with resources.server, which does the sampling")
        if self.cluster and isinstance(self.gpus, tuple):
            raise ValueError("Ray picks the GPUs of resources.cluster, so resources.gpus must be their number")
        if not self.server and self.changed("server_timeout_seconds"):
            raise ValueError("resources.server_timeout_seconds needs resources.server")
        return self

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
    keep: Literal["last", "epochs", "all"] = "last"
    """Keep only the newest state, also each epoch's last weights, or every phase's weights and state."""
    keep_best: bool = True
    """With `eval.every`, also keep the weights of the step with the best held-out score."""
