"""One way to lay a run out, and whether sgpo can run it."""

from dataclasses import dataclass, replace
from math import gcd

from sgpo_core.config import defaults
from sgpo_core.config.parallelism import Degrees
from sgpo_core.config.settings import Settings
from sgpo_core.engines.hardware import Demands, choose_layout
from sgpo_core.errors import InputError
from sgpo_core.estimate.cluster import Cluster
from sgpo_core.estimate.drafting import Gains
from sgpo_core.estimate.workload import Models

SHARED_SCHEDULES = ("co-located", "hybrid")
SPLIT_SCHEDULES = ("disaggregated", "fused", "asynchronous")

# vLLM's own default.
_VLLM_CPU_SAMPLES = 256
# The share of our drafter's accepted tokens that vLLM's gets, in benchmarks/drafts_vllm.py.
_VLLM_DRAFTS = 0.85
_FOLLOWING = ("samplers", "tensor_parallel", "learner", "zero_stage", "vllm.gpu_memory_utilization")


_IN_WORDS = {name: f"{name} parallel {{}}" for name in ("data", "tensor", "pipeline", "expert")} | {
    "context": "sequence parallel {}",
    "sequence": "divided norms",
    "sampler tensor": "{} GPUs a sampler",
}
"""The fields have Megatron's names, and these are those of our settings."""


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
    micro_batch_tokens: int = defaults.CUDA_LEARNER.micro_batch_tokens
    element_bytes: int = 2
    fp8_cache: bool = False
    fused: bool = True
    """Whether the learner is compiled."""
    vllm: bool = True
    sampler_tensor: int = 1
    sampler_share: float = defaults.VLLM_SHARE_BESIDE_LEARNER
    """vLLM's share of a GPU's memory."""
    max_samples: int = defaults.MAX_SAMPLES
    """Decoded at once by a replica."""
    draft_tokens: int = 0
    max_staleness: int = 0
    continuous: bool = False

    @property
    def data(self) -> int:
        return self.learners // (self.tensor * self.pipeline * self.context)

    @property
    def cache_bytes(self) -> int:
        return 1 if self.fp8_cache else self.element_bytes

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

    def tokens_per_pass(self, gains: Gains, drafted: int) -> float:
        return 1 + (gains[min(drafted, len(gains) - 1)] - 1) * (_VLLM_DRAFTS if self.vllm else 1)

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
        parts = [_IN_WORDS.get(name, name).format(degree) for name, degree in self.techniques.items()]
        pools = [] if self.shares_devices else [f"{self.samplers} sample, {self.learners} train"]
        stale = [f"{'continuous at ' * self.streams}staleness {self.staleness}"] if self.staleness else []
        return ", ".join((pools + parts or ["one device"]) + stale)


def obstacles(layout: Parallelism, models: Models) -> list[str]:
    """What this layout needs that sgpo lacks."""
    lacking = ["the fused schedule"] if layout.schedule == "fused" else []
    lacking += ["pipeline parallelism"] * (layout.pipeline > 1) + ["divided norms"] * layout.sequence
    if layout.degrees.obstacle(layout.learners) or model_obstacle(layout, models):
        lacking.append("this way of dividing this model")
    return lacking + (["data parallelism without ZeRO"] if layout.learners > 1 and not layout.zero else [])


def model_obstacle(layout: Parallelism, models: Models) -> str | None:
    training = models.policy.divisible._replace(adapters=bool(models.lora_rank), separate_critic=bool(models.critic))
    return training.obstacle(layout.degrees)


def recipe_layout(settings: Settings, cluster: Cluster, kv_heads: int) -> Parallelism:
    """What a run would choose on this cluster. A server's sampling is counted as if the run's own devices did it."""
    gpus = cluster.gpus // cluster.nodes
    there = settings.resources.model_copy(update={"gpus": gpus, "cluster": None, "server": None})
    run = choose_layout(there, gpus, False, cluster.nodes, Demands.of(settings.train), has_vllm=cluster.has_vllm)
    memory, vllm = run.memory, run.sampler == "vllm"
    split = there.tensor_parallel or gcd(run.tensor_parallel, kv_heads)
    if kv_heads % split:
        raise InputError(f"resources.tensor_parallel = {split} must divide the model's {kv_heads} key and value heads.")
    if gpus and cluster.nodes * (gpus // split) < run.replicas:
        raise InputError(f"resources.tensor_parallel = {split} would spread a replica over nodes of {gpus} GPUs each.")
    share = defaults.VLLM_SHARE_ALONE if run.samplers else defaults.VLLM_SHARE_BESIDE_LEARNER
    most = defaults.VLLM_GPU_SAMPLES if gpus else _VLLM_CPU_SAMPLES
    options = {"gpu_memory_utilization": share, "max_num_seqs": most}
    options |= {name: own for name, own in run.vllm.items() if isinstance(own, int | float) and own > 0}
    layout = Parallelism(
        learners=run.ranks - run.samplers,
        samplers=run.samplers or run.ranks,
        schedule="asynchronous" if settings.train.max_staleness else "disaggregated",
        zero=memory.zero_stage if run.learner == "deepspeed" else 0,
        context=there.sequence_parallel,
        tensor=there.train_tensor_parallel,
        expert=there.expert_parallel,
        offload=memory.offload,
        checkpointing=memory.activation_checkpointing,
        micro_batch_tokens=memory.micro_batch_tokens,
        element_bytes=2 if run.precision == "bfloat16" else 4,
        fp8_cache=vllm and str(run.vllm.get("kv_cache_dtype")).startswith("fp8"),
        fused=memory.compile,
        vllm=vllm,
        sampler_tensor=split,
        sampler_share=options["gpu_memory_utilization"],
        max_samples=int(options["max_num_seqs"]) if vllm else run.max_samples,
        draft_tokens=0 if settings.resources.server else run.draft_tokens,
        max_staleness=settings.train.max_staleness,
        continuous=run.continuous,
    )
    return layout if run.samplers else replace(layout, schedule=layout.shared_schedule)


def overrides(layout: Parallelism, recipes: Parallelism, settings: Settings, cluster: Cluster) -> list[str]:
    """The KEY=VALUE settings that turn the recipe's layout into this runnable layout."""
    own, wanted = _values(recipes), _values(layout)
    # Several defaults follow from the placement.
    moved = any(own[key] != wanted[key] for key in ("samplers", "tensor_parallel"))
    changed = {key: value for key, value in wanted.items() if value != own.get(key) or (moved and key in _FOLLOWING)}
    if cluster.device.is_gpu:
        changed = {"gpus": cluster.devices if settings.resources.cluster else cluster.per_node} | changed
    elif layout.learners != recipes.learners:
        changed["cpu_ranks"] = layout.learners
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
