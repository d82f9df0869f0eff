"""Which engines run on which devices. Ranks get this instead of the settings."""

import os
from dataclasses import dataclass, field
from typing import Any

from sgpo_core.config.defaults import MAX_SAMPLES
from sgpo_core.training.options import MemoryOptions


@dataclass(frozen=True)
class Server:
    url: str
    timeout_seconds: float = 1800


@dataclass(frozen=True)
class Layout:
    device: str = "cpu"
    """ "cpu", "cuda" or "mps"."""
    gpus: tuple[int, ...] = ()
    """On each node. On a named cluster, where Ray picks them, only their number counts."""
    ranks: int = 1
    """Over all nodes."""
    nodes: int = 1
    """Those that torchrun started."""
    cluster: str | None = None
    threads: str | None = None
    """The user's OMP_NUM_THREADS."""
    sampler: str | None = "torch"
    learner: str | None = "torch"
    samplers: int = 0
    """The last so many ranks only sample, and the others only learn. With 0 every rank does both."""
    continuous: bool = False
    """Whether the KV cache is kept through an update."""
    server: Server | None = None
    transfer: str | None = None
    precision: str = "float32"
    tensor_parallel: int = 1
    max_samples: int = MAX_SAMPLES
    draft_tokens: int = 0
    memory: MemoryOptions = field(default_factory=MemoryOptions)
    vllm: dict[str, Any] = field(default_factory=dict)
    part: range | None = None
    """The ranks of one side, where this describes only that side."""

    @property
    def separate(self) -> bool:
        return bool(self.samplers or self.server)

    @property
    def in_process(self) -> bool:
        """vLLM and DeepSpeed set process-wide state, so they always get processes of their own."""
        return self.ranks == 1 and self.sampler == self.learner == "torch" and not (self.separate or self.cluster)

    @property
    def spans_hosts(self) -> bool:
        """Whether ranks may run on other hosts than the command's."""
        return bool(self.cluster) or self.nodes > 1

    @property
    def replicas(self) -> int:
        return 1 if self.server else (self.samplers or self.ranks) // self.tensor_parallel

    @property
    def merges_adapters(self) -> bool:
        """float32 keeps a merged update, where bfloat16 would round most of it away, and torch then decodes faster."""
        return self.sampler == "torch" and self.precision == "float32" and not self.server

    @property
    def tries_drafts(self) -> bool:
        """They are known to pay only in the torch sampler on a CPU."""
        return bool(self.draft_tokens) and (self.sampler, self.device) != ("torch", "cpu")

    def sends_adapter(self, base: "Base", lora_rank: int | None) -> bool:
        return 0 < (lora_rank or 0) <= (base.lora_rank or 0) and not self.merges_adapters

    @property
    def members(self) -> range:
        return self.part or range(self.ranks)

    @property
    def ranks_per_node(self) -> int:
        return self.ranks // self.nodes

    def __str__(self) -> str:
        where = f"GPU {', '.join(map(str, self.gpus))}" if self.gpus else self.device.upper()
        if self.cluster:
            where = f"the {'GPUs' if self.gpus else 'CPUs'} of the Ray cluster at {self.cluster}"
        where += f" of {self.nodes} nodes" if self.nodes > 1 else ""
        learner = f"DeepSpeed ZeRO-{self.memory.zero_stage}" if self.learner == "deepspeed" else "torch"
        sampler = "a vLLM server" if self.server else "vLLM sampler" if self.sampler == "vllm" else "torch sampler"
        ranks = f", {self.ranks} ranks" if self.ranks > 1 else ""
        ranks += f" of which {self.samplers} only sample" if self.samplers else ""
        return f"{sampler} and {learner} learner on {where}{ranks}, in {self.precision}"


@dataclass(frozen=True)
class Base:
    """The model that a worker group is built around."""

    folder: str
    context: int
    trust_remote_code: bool = False
    name: str = ""
    """On the hub."""
    lora_rank: int | None = None
    """Samplers make room for adapters up to this rank. Those of a higher rank reach them merged into the weights."""
    kv_heads: int = 0
    """A replica's ranks must divide them. 0 if they are not known."""


def host_device_name(gpu: int) -> str:
    """What the host calls a device that this process sees under this index."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[gpu].strip() if visible else str(gpu)
