"""A model and sizes for a first run, and whether training it fits the hardware."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from sgpo_core.config.settings import Settings
from sgpo_core.estimate.architecture import Architecture
from sgpo_core.estimate.cluster import Cluster
from sgpo_core.estimate.evidence import Evidence, Stored, assumed_table, expected_answers
from sgpo_core.estimate.layout import recipe_layout
from sgpo_core.estimate.memory import estimate_memory
from sgpo_core.estimate.workload import Models, build_workload

# Largest first. All follow instructions, and none thinks at length before it answers.
GPU_MODELS = ("Qwen/Qwen3-4B-Instruct-2507", "Qwen/Qwen2.5-1.5B-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct")
CPU_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# For fragments, and for the estimate's own error.
_HEADROOM = 0.1
_ENOUGH_PROBLEMS = 1000


class Sizes(NamedTuple):
    max_tokens: int
    batch_prompts: int
    lr: float
    eval_samples: int
    eval_limit: int
    problems: int | None


def first_sizes(cluster: Cluster) -> Sizes:
    if not cluster.device.is_gpu:
        return Sizes(256, 8, 1e-5, 4, 32, 128)
    return Sizes(2048, 64, 1e-6, 8, 500, None) if cluster.devices > 1 else Sizes(1024, 32, 1e-6, 8, 200, 4000)


def ways_to_train(cluster: Cluster, adapters: bool) -> Iterator[dict[str, tuple[Any, str]]]:
    """Settings with their reasons, from the way that gives up nothing to the one that needs the least memory."""
    yield {}
    split: dict[str, tuple[Any, str]] = {}
    if cluster.device.is_gpu and cluster.devices > 1:
        yield (split := {"resources.zero_stage": (3, "The weights are split over the GPUs, to make room.")})
    short = {"resources.micro_batch_tokens": (4096, "Smaller passes need less memory, and give the same update.")}
    if cluster.device.is_gpu:
        yield split | short
    if adapters:
        lora = {
            "train.lora_rank": (32, "Training all the weights would not fit in memory, so only adapters are trained."),
            "train.lr": (1e-5, "Adapters need a higher rate than whole weights do."),
        }
        yield lora
        if cluster.device.is_gpu:
            yield lora | split | short


def fits(settings: Settings, policy: Architecture, cluster: Cluster, prompt_tokens: float) -> bool:
    evidence = Evidence(assumed_table([prompt_tokens] * _ENOUGH_PROBLEMS), expected_answers(settings, Stored([])))
    models = Models.of(settings, policy, policy if settings.train.critic else None)
    workload = build_workload(settings, models, evidence)
    memory = estimate_memory(workload, recipe_layout(settings, cluster, policy.kv_heads), cluster)
    return not memory.short and memory.training <= (1 - _HEADROOM) * cluster.device.memory
