"""Spends a GPU's spare memory on speed, in the settings that the user left unset."""

from collections.abc import Iterator
from dataclasses import replace

from sgpo_core.config.defaults import SPARE_BRANCH_RATIO, VLLM_SHARE_ALONE
from sgpo_core.config.reward import BUILT_IN_VERIFIERS
from sgpo_core.config.settings import Settings
from sgpo_core.estimate import roofline
from sgpo_core.estimate.cluster import Cluster
from sgpo_core.estimate.layout import Parallelism
from sgpo_core.estimate.memory import estimate_memory
from sgpo_core.estimate.workload import Workload

# Nobody asked for these choices, so they leave twice the room that a recommended layout does.
_HEADROOM = 0.2
_SHARE_STEPS = 20
_COUNTED_VLLM_OPTIONS = {"gpu_memory_utilization", "max_num_seqs", "enable_prefix_caching", "disable_log_stats"}


def _is_all_counted(settings: Settings) -> bool:
    """Whether the estimate counts all that such a run keeps on its GPUs. Users' code may load a model of its own."""
    resources, reward = settings.resources, settings.reward
    sources = (*settings.data.train_sources(), *settings.data.eval_sources())
    users_code = reward.functions or any(
        settings.verifier_for(each).verifier not in BUILT_IN_VERIFIERS for each in sources
    )
    other_stages = settings.sft.before or settings.sft.after or settings.environment.has_episodes
    other_engines = resources.cluster or resources.vllm.keys() - _COUNTED_VLLM_OPTIONS
    return resources.check_memory and not (
        users_code or other_stages or other_engines or reward.model or settings.train.critic
    )


def with_spare_memory(layout: Parallelism, settings: Settings, workload: Workload, cluster: Cluster) -> Parallelism:
    """Never leaner than `layout`, and the same where there is nothing to spare."""
    if not (cluster.device.is_gpu and cluster.nodes == 1 and _is_all_counted(settings)):
        return layout

    def has_room(changed: Parallelism) -> bool:
        memory = estimate_memory(workload, changed, cluster, at_worst=True)
        return not memory.short and memory.peak <= (1 - _HEADROOM) * cluster.device.memory

    def update_seconds(changed: Parallelism) -> float:
        return sum(part.seconds for part in roofline.training(workload.models, workload.busiest, changed, cluster))

    layout = min([layout, *filter(has_room, _without_checkpointing(layout, settings, workload))], key=update_seconds)
    return next(filter(has_room, _larger_shares(layout, settings)), layout)


def _without_checkpointing(layout: Parallelism, settings: Settings, workload: Workload) -> Iterator[Parallelism]:
    resources, policy = settings.resources, workload.models.policy
    # The estimate does not know what padded batches and experts keep for the backward pass.
    if resources.activation_checkpointing is None and not (policy.divisible.unpacked or policy.experts):
        prompts = max(phase.trained.group * phase.trained.prompt_tokens for phase in workload.phases)
        for shrink in (1,) if resources.micro_batch_tokens else (1, 2, 4):
            # A group that no micro-batch holds would compute its prompt several times.
            if prompts <= SPARE_BRANCH_RATIO * (tokens := layout.micro_batch_tokens // shrink):
                yield replace(layout, checkpointing=False, micro_batch_tokens=tokens)


def _larger_shares(layout: Parallelism, settings: Settings) -> Iterator[Parallelism]:
    """Largest first."""
    if layout.vllm and "gpu_memory_utilization" not in settings.resources.vllm:
        for step in range(round(VLLM_SHARE_ALONE * _SHARE_STEPS), round(layout.sampler_share * _SHARE_STEPS), -1):
            yield replace(layout, sampler_share=step / _SHARE_STEPS)
