"""Which engines run on which devices. Ranks get this instead of the settings."""

from dataclasses import dataclass, field
from typing import Any

from sgpo_core.training.options import MemoryOptions


@dataclass(frozen=True)
class Layout:
    device: str = "cpu"
    """ "cpu", "cuda" or "mps"."""
    gpus: tuple[int, ...] = ()
    ranks: int = 1
    sampler: str = "torch"
    learner: str = "torch"
    precision: str = "float32"
    tensor_parallel: int = 1
    max_samples: int = 256
    memory: MemoryOptions = field(default_factory=MemoryOptions)
    vllm: dict[str, Any] = field(default_factory=dict)

    @property
    def in_process(self) -> bool:
        """vLLM and DeepSpeed set process-wide state, so they always get processes of their own."""
        return self.ranks == 1 and self.sampler == self.learner == "torch"

    @property
    def replicas(self) -> int:
        return self.ranks // self.tensor_parallel

    def __str__(self) -> str:
        where = f"GPU {', '.join(map(str, self.gpus))}" if self.gpus else self.device.upper()
        learner = f"DeepSpeed ZeRO-{self.memory.zero_stage}" if self.learner == "deepspeed" else "torch"
        sampler = "vLLM" if self.sampler == "vllm" else "torch"
        ranks = f", {self.ranks} ranks" if self.ranks > 1 else ""
        return f"{sampler} sampler and {learner} learner on {where}{ranks}, in {self.precision}"


@dataclass(frozen=True)
class Base:
    """The model that a worker group is built around."""

    folder: str
    context: int
    trust_remote_code: bool = False
