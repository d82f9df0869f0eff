"""Spends a GPU's spare memory on speed, in the settings that the user left unset."""

from collections.abc import Iterator
from dataclasses import replace

from sgpo_core.config.defaults import VLLM_SHARE_ALONE
from sgpo_core.config.settings import Settings
from sgpo_core.cost import roofline
from sgpo_core.cost.cluster import Cluster
from sgpo_core.cost.layout import Parallelism
from sgpo_core.cost.memory import estimate_memory
from sgpo_core.cost.workload import Workload

# Nobody asked for these choices, so they leave twice the room that a recommended layout does.
_HEADROOM = 0.2
_SHARE_STEPS = 20


def _is_all_counted(settings: Settings) -> bool:
    """Whether the estimate counts all that such a run keeps on its GPUs."""
    resources = settings.resources
    other_stages = settings.sft.before or settings.sft.after or settings.environment.has_episodes
    other_models = settings.reward.model or settings.train.critic
    vllm_is_sized = resources.vllm.keys() & {"kv_cache_memory_bytes", "speculative_config"}
    return resources.check_memory and not (resources.cluster or other_stages or other_models or vllm_is_sized)


def with_spare_memory(layout: Parallelism, settings: Settings, workload: Workload, cluster: Cluster) -> Parallelism:
    """Never leaner than `layout`, and the same where there is nothing to spare."""
    if not (cluster.device.is_gpu and cluster.nodes == 1 and _is_all_counted(settings)):
        return layout
    busiest = max(workload.phases, key=lambda phase: phase.steps * phase.trained.rollouts).trained

    def has_room(changed: Parallelism) -> bool:
        # Answers may grow until they fill a micro-batch.
        memory = estimate_memory(workload, changed, cluster, full_micro_batch=True)
        return not memory.short and memory.peak <= (1 - _HEADROOM) * cluster.device.memory

    def update_seconds(changed: Parallelism) -> float:
        return sum(part.seconds for part in roofline.training(workload.models, busiest, changed, cluster))

    layout = min([layout, *filter(has_room, _without_checkpointing(layout, settings, workload))], key=update_seconds)
    return next(filter(has_room, _larger_shares(layout, settings)), layout)


def _without_checkpointing(layout: Parallelism, settings: Settings, workload: Workload) -> Iterator[Parallelism]:
    resources, policy = settings.resources, workload.models.policy
    # The estimate does not know what padded batches and experts keep for the backward pass.
    if resources.activation_checkpointing is None and not (policy.divisible.unpacked or policy.experts):
        for shrink in (1,) if resources.micro_batch_tokens else (1, 2, 4):
            yield replace(layout, checkpointing=False, micro_batch_tokens=layout.micro_batch_tokens // shrink)


def _larger_shares(layout: Parallelism, settings: Settings) -> Iterator[Parallelism]:
    """Largest first."""
    if layout.vllm and "gpu_memory_utilization" not in settings.resources.vllm:
        for step in range(round(VLLM_SHARE_ALONE * _SHARE_STEPS), round(layout.sampler_share * _SHARE_STEPS), -1):
            yield replace(layout, sampler_share=step / _SHARE_STEPS)
