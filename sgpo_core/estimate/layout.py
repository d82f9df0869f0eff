"""One way to lay a run out, and whether sgpo can run it."""

from dataclasses import dataclass, replace

from sgpo_core.config.defaults import CUDA_LEARNER, MAX_SAMPLES, VLLM_SHARE_ALONE, VLLM_SHARE_BESIDE_LEARNER
from sgpo_core.config.parallelism import Degrees
from sgpo_core.config.resources import ResourceSettings
from sgpo_core.config.settings import Settings
from sgpo_core.errors import InputError
from sgpo_core.estimate.cluster import Cluster
from sgpo_core.estimate.workload import Models

SHARED_SCHEDULES = ("co-located", "hybrid")
SPLIT_SCHEDULES = ("disaggregated", "fused", "asynchronous")

# All that sgpo runs today. `obstacles` and the printed marks follow from these.
RUNNABLE_SCHEDULES = ("co-located", "hybrid", "disaggregated", "asynchronous")
RUNNABLE_TECHNIQUES = (
    *("data", "tensor", "context", "expert", "sampler tensor"),
    *("ZeRO-1", "ZeRO-2", "ZeRO-3", "offload", "checkpointing"),
)

# vLLM's own defaults, on an 80 GB card and on a CPU.
_VLLM_GPU_SEQS, _VLLM_CPU_SEQS = 1024, 256
_FOLLOWING = ("samplers", "tensor_parallel", "learner", "zero_stage", "vllm.gpu_memory_utilization")
_SIZED = ("activation_checkpointing", "micro_batch_tokens", "vllm.gpu_memory_utilization")


@dataclass(frozen=True)
class Parallelism:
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
    micro_batch_tokens: int = CUDA_LEARNER.micro_batch_tokens
    element_bytes: int = 2
    fused: bool = True
    """Whether the learner is compiled."""
    vllm: bool = True
    sampler_tensor: int = 1
    sampler_share: float = VLLM_SHARE_BESIDE_LEARNER
    """vLLM's share of a GPU's memory."""
    max_samples: int = MAX_SAMPLES
    """Decoded at once by a replica."""
    max_staleness: int = 0
    continuous: bool = False

    @property
    def data(self) -> int:
        return self.learners // (self.tensor * self.pipeline * self.context)

    @property
    def degrees(self) -> Degrees:
        return Degrees(self.context, self.tensor, self.expert)

    @property
    def shared_schedule(self) -> str:
        """Its name, where every device both samples and trains."""
        is_alike = self.pipeline * self.context * self.expert == 1 and self.tensor in (1, self.sampler_tensor)
        return "co-located" if is_alike else "hybrid"

    @property
    def replicas(self) -> int:
        return self.samplers // self.sampler_tensor

    @property
    def shares_devices(self) -> bool:
        return self.schedule in SHARED_SCHEDULES

    @property
    def staleness(self) -> int:
        """Pools of their own either overlap, which needs some, or have none."""
        if self.shares_devices:
            return self.max_staleness
        return max(1, self.max_staleness) if self.schedule == "asynchronous" else 0

    @property
    def streams(self) -> bool:
        return self.continuous and self.staleness > 0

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
        stale = [f"{'continuous at ' * self.streams}staleness {self.staleness}"] if self.staleness else []
        return ", ".join((pools + parts or ["one device"]) + stale)


def obstacles(layout: Parallelism, models: Models) -> list[str]:
    """What this layout needs that sgpo lacks."""
    lacking = [] if layout.schedule in RUNNABLE_SCHEDULES else [f"the {layout.schedule} schedule"]
    lacking += [f"{name} parallelism" for name in layout.techniques if name not in RUNNABLE_TECHNIQUES]
    if layout.degrees.obstacle(layout.learners) or model_obstacle(layout, models):
        lacking.append("this way of dividing this model")
    return lacking + (["data parallelism without ZeRO"] if layout.learners > 1 and not layout.zero else [])


def model_obstacle(layout: Parallelism, models: Models) -> str | None:
    training = models.policy.divisible._replace(adapters=bool(models.lora_rank), separate_critic=bool(models.critic))
    return training.obstacle(layout.degrees)


def recipe_layout(settings: Settings, cluster: Cluster, kv_heads: int) -> Parallelism:
    """What a run with these settings would choose, where vLLM is installed."""
    resources, gpu, devices = settings.resources, cluster.device.is_gpu, cluster.devices
    asynchronous = settings.train.max_staleness > 0
    apart = resources.samplers_among(devices, asynchronous) if gpu else 0
    if apart >= devices:
        raise InputError(f"resources.samplers = {apart} leaves none of the {devices} devices for the learner.")
    vllm = resources.sampler == "vllm" if resources.sampler else gpu
    share, most = resources.vllm.get("gpu_memory_utilization"), resources.vllm.get("max_num_seqs")
    precision, micro_batch_tokens, checkpointing = resources.learner_on(gpu)
    if obstacle := resources.degrees.obstacle(devices - apart):
        raise InputError(f"{obstacle}.")
    layout = Parallelism(
        learners=devices - apart,
        samplers=apart or devices,
        schedule="co-located" if not apart else "asynchronous" if asynchronous else "disaggregated",
        zero=resources.zero_stage if devices - apart > 1 or resources.learner == "deepspeed" else 0,
        context=resources.sequence_parallel,
        tensor=resources.train_tensor_parallel,
        expert=resources.expert_parallel,
        offload=resources.offload,
        checkpointing=checkpointing,
        micro_batch_tokens=micro_batch_tokens,
        element_bytes=2 if precision == "bfloat16" else 4,
        fused=gpu and vllm if resources.compile is None else resources.compile,
        vllm=vllm,
        sampler_tensor=resources.replica_size(vllm, apart or devices, cluster.per_node, kv_heads),
        sampler_share=share if isinstance(share, float) else VLLM_SHARE_ALONE if apart else VLLM_SHARE_BESIDE_LEARNER,
        max_samples=(most if isinstance(most, int) and most > 0 else _VLLM_GPU_SEQS if gpu else _VLLM_CPU_SEQS)
        if vllm
        else resources.max_samples,
        max_staleness=settings.train.max_staleness,
        continuous=settings.train.continuous,
    )
    return layout if apart else replace(layout, schedule=layout.shared_schedule)


def require_engines(layout: Parallelism, resources: ResourceSettings, cluster: Cluster) -> None:
    """What a run would refuse on GPUs that are not here to be asked. A test holds it to `choose_layout`."""
    split = layout.sampler_tensor
    if resources.learner == "torch" and layout.learners > 1:
        raise InputError(
            f'The torch learner runs on one device, not {layout.learners}. Set resources.learner="deepspeed".'
        )
    if split > 1 and (not layout.vllm or layout.samplers % split):
        raise InputError(
            f"resources.tensor_parallel needs the vLLM sampler, and must divide the {layout.samplers} ranks."
        )
    if cluster.nodes * (cluster.per_node // split) < layout.replicas:
        raise InputError(
            f"resources.tensor_parallel = {split} would spread a replica over nodes of {cluster.per_node} GPUs each."
        )
    if resources.offload and not layout.zero:
        raise InputError('resources.offload needs resources.learner="deepspeed".')


def overrides(layout: Parallelism, recipes: Parallelism, settings: Settings, cluster: Cluster) -> list[str]:
    """The KEY=VALUE settings that turn the recipe's layout into this runnable layout."""
    own, wanted = _values(recipes), _values(layout)
    # Several defaults follow from the placement.
    moved = any(own[key] != wanted[key] for key in ("samplers", "tensor_parallel"))
    changed = {key: value for key, value in wanted.items() if value != own.get(key) or (moved and key in _FOLLOWING)}
    if cluster.device.is_gpu and cluster.nodes == 1 and layout != recipes:
        # Unset, these follow from the memory that the others leave.
        changed |= {key: wanted[key] for key in _SIZED if layout.vllm or not key.startswith("vllm")}
    if cluster.device.is_gpu:
        changed = {"gpus": cluster.devices if settings.resources.cluster else cluster.per_node} | changed
    found = [f"resources.{key}={str(value).lower()}" for key, value in changed.items()]
    if layout.staleness != settings.train.max_staleness:
        found.append(f"train.max_staleness={layout.staleness}")
    if layout.streams != settings.train.continuous:
        found.append("train.continuous=false")
    return found


def _values(layout: Parallelism) -> dict[str, object]:
    return {
        "samplers": 0 if layout.shares_devices else layout.samplers,
        "learner": "deepspeed" if layout.zero else "torch",
        **({"zero_stage": layout.zero} if layout.zero else {}),
        **layout.degrees._asdict(),
        "offload": layout.offload,
        "activation_checkpointing": layout.checkpointing,
        "micro_batch_tokens": layout.micro_batch_tokens,
        "tensor_parallel": layout.sampler_tensor,
        "vllm.gpu_memory_utilization": layout.sampler_share,
    }
