"""One way to lay a run out, and whether sgpo can run it."""

from dataclasses import dataclass

from sgpo_core.config.resources import ResourceSettings
from sgpo_core.cost.cluster import Cluster

SHARED_SCHEDULES = ("co-located", "hybrid")
SPLIT_SCHEDULES = ("disaggregated", "fused", "asynchronous")

# All that sgpo runs today. `obstacles` and the printed marks follow from these.
RUNNABLE_SCHEDULES = ("co-located",)
RUNNABLE_TECHNIQUES = ("data", "ZeRO-1", "ZeRO-2", "ZeRO-3", "offload", "checkpointing", "sampler tensor")
RUNNABLE_NODES = 1


@dataclass(frozen=True)
class Layout:
    learners: int = 1
    """Devices that train."""
    samplers: int = 1
    """Devices that sample: the same ones, unless the schedule splits the cluster."""
    schedule: str = "co-located"
    tensor: int = 1
    sequence: bool = False
    """Split the norms' activations over the tensor group too."""
    pipeline: int = 1
    context: int = 1
    expert: int = 1
    """Carved out of the data-parallel ranks."""
    zero: int = 0
    offload: bool = False
    checkpointing: bool = False
    micro_batch_tokens: int = 16384
    element_bytes: int = 2
    vllm: bool = True
    sampler_tensor: int = 1
    sampler_share: float = 0.5
    """vLLM's share of a GPU's memory."""
    max_samples: int = 256
    """Decoded at once by a replica."""

    @property
    def data(self) -> int:
        return self.learners // (self.tensor * self.pipeline * self.context)

    @property
    def replicas(self) -> int:
        return self.samplers // self.sampler_tensor

    @property
    def shares_devices(self) -> bool:
        return self.schedule in SHARED_SCHEDULES

    @property
    def techniques(self) -> dict[str, int]:
        """Those in use, with their degrees. A switch has degree 1."""
        degrees = {name: getattr(self, name) for name in ("data", "tensor", "pipeline", "context", "expert")}
        switches = {
            "sequence": self.sequence,
            f"ZeRO-{self.zero}": self.zero > 0,
            "offload": self.offload,
            "checkpointing": self.checkpointing,
        }
        used = {name: degree for name, degree in degrees.items() if degree > 1}
        used |= {name: 1 for name, on in switches.items() if on}
        return used | ({"sampler tensor": self.sampler_tensor} if self.sampler_tensor > 1 else {})

    def __str__(self) -> str:
        parts = [name if degree == 1 else f"{name} {degree}" for name, degree in self.techniques.items()]
        pools = [] if self.shares_devices else [f"{self.samplers} sample, {self.learners} train"]
        return ", ".join(pools + parts) or "one device"


def obstacles(layout: Layout, cluster: Cluster) -> list[str]:
    """What this layout needs that sgpo lacks."""
    lacking = [] if layout.schedule in RUNNABLE_SCHEDULES else [f"the {layout.schedule} schedule"]
    lacking += [f"{name} parallelism" for name in layout.techniques if name not in RUNNABLE_TECHNIQUES]
    lacking += ["data parallelism without ZeRO"] if layout.data > 1 and not layout.zero else []
    return lacking + (["several nodes"] if cluster.nodes > RUNNABLE_NODES else [])


def recipe_layout(resources: ResourceSettings, cluster: Cluster) -> Layout:
    """What a run with these settings would choose, where vLLM is installed."""
    gpu, devices = cluster.device.is_gpu, cluster.devices
    vllm = resources.sampler == "vllm" if resources.sampler else gpu
    share, most = resources.vllm.get("gpu_memory_utilization"), resources.vllm.get("max_num_seqs")
    return Layout(
        learners=devices,
        samplers=devices,
        zero=resources.zero_stage if devices > 1 or resources.learner == "deepspeed" else 0,
        offload=resources.offload,
        checkpointing=gpu if resources.activation_checkpointing is None else resources.activation_checkpointing,
        micro_batch_tokens=resources.micro_batch_tokens or (16384 if gpu else 640),
        element_bytes=2 if (resources.precision or ("bfloat16" if gpu else "float32")) == "bfloat16" else 4,
        vllm=vllm,
        sampler_tensor=resources.tensor_parallel,
        sampler_share=share if isinstance(share, float) else 0.5,
        max_samples=(most if isinstance(most, int) and most > 0 else 1024) if vllm else resources.max_samples,
    )


def overrides(layout: Layout, resources: ResourceSettings, cluster: Cluster) -> list[str]:
    """The KEY=VALUE settings that turn a recipe into this runnable layout."""
    own, wanted = _values(recipe_layout(resources, cluster)), _values(layout)
    changed = {key: value for key, value in wanted.items() if value != own.get(key)}
    if cluster.device.is_gpu:
        changed = {"gpus": cluster.devices} | changed
    return [f"resources.{key}={str(value).lower()}" for key, value in changed.items()]


def _values(layout: Layout) -> dict[str, object]:
    return {
        "learner": "deepspeed" if layout.zero else "torch",
        **({"zero_stage": layout.zero} if layout.zero else {}),
        "offload": layout.offload,
        "activation_checkpointing": layout.checkpointing,
        "micro_batch_tokens": layout.micro_batch_tokens,
        "tensor_parallel": layout.sampler_tensor,
        "vllm.gpu_memory_utilization": layout.sampler_share,
    }
