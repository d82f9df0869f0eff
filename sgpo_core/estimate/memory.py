"""Bytes on the fullest device, in each part of a step."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from sgpo_core.config import defaults
from sgpo_core.estimate.architecture import Architecture
from sgpo_core.estimate.cluster import GIB, Cluster
from sgpo_core.estimate.layout import Parallelism
from sgpo_core.estimate.workload import Models, Workload

_VLLM_WORKSPACE = 2 * GIB


class ModelState(NamedTuple):
    weights: float
    gradients: float
    optimizer: float
    reference: float
    teacher: float


@dataclass(frozen=True)
class Memory:
    generation: float
    assessment: float
    training: float
    peak: float
    short: float
    """How much more a device would need. Zero if the run fits."""
    cache_tokens: float
    """What a replica's KV cache holds."""
    parts: dict[str, float]


def held_share(models: Models, layout: Parallelism) -> float:
    """The share of the model that one device computes with."""
    policy = models.policy
    experts = policy.expert_parameters / policy.parameters
    # Tensor parallelism leaves the embeddings and the head whole.
    whole = min(1 - experts, 2 * policy.vocabulary * policy.width / policy.parameters)
    return (whole + (1 - whole - experts + experts / layout.expert) / layout.tensor) / layout.pipeline


def model_state(models: Models, layout: Parallelism) -> ModelState:
    element, held = layout.element_bytes, held_share(models, layout)
    sharded = held_share(models, replace(layout, expert=1)) / (layout.data * layout.context)
    weights, gradients, optimizer = (sharded if layout.zero >= stage else held for stage in (3, 2, 1))
    # Two float32 moments, and a float32 master where the products are in a smaller type.
    moments = models.trained_parameters * optimizer * (8 if element == 4 else 12)
    return ModelState(
        weights=models.parameters * weights * element,
        gradients=models.trained_parameters * gradients * 4,
        optimizer=0 if layout.offload else moments,
        reference=models.reference * models.policy.parameters * element / layout.learners,
        teacher=models.held_teacher.parameters * element / layout.learners if models.held_teacher else 0,
    )


def activations(models: Models, layout: Parallelism, tokens: float) -> float:
    """Kept for the backward pass of a micro-batch."""
    total = 0.0
    for model in filter(None, (models.policy, models.critic)):
        norms, products = model.layer_activations(layout.element_bytes, layout.fused)
        whole = 1 / layout.tensor if layout.sequence else 1
        layer = norms * whole + products / layout.tensor
        # A pipeline's first stage has a share of the layers, but as many micro-batches in flight as there are stages.
        inputs = model.layers * model.width * layout.element_bytes * whole
        total += inputs + layer if layout.checkpointing else model.layers * layer
    return total * tokens / layout.context


def _gathered(model: Architecture, layout: Parallelism) -> float:
    """Of a frozen model that ranks divide: its embeddings, its head and two layers."""
    elements = 2 * (model.vocabulary * model.width + model.parameters / model.layers)
    return elements * layout.element_bytes * (layout.learners > 1)


def estimate_memory(workload: Workload, layout: Parallelism, cluster: Cluster) -> Memory:
    models, policy, device = workload.models, workload.models.policy, cluster.device
    element, state = layout.element_bytes, model_state(models, layout)
    host = model_state(models, replace(layout, offload=False)).optimizer if layout.offload else 0
    most = max((phase.sampled.counts[0] for phase in workload.phases), default=0) / layout.data
    tokens = max(min(layout.micro_batch_tokens, most), workload.context)
    kept = activations(models, layout, tokens)
    # A chunk of logits with its gradient, and the head's float32 gradient.
    chunk = defaults.CUDA_CHUNK_LOGITS if device.is_gpu else defaults.CHUNK_LOGITS
    head = 4 * (2 * min(tokens * policy.vocabulary, chunk) + policy.vocabulary * policy.width)
    gathered = element * (policy.vocabulary * policy.width + 2 * policy.parameters / policy.layers) * (layout.zero == 3)
    # The torch learner frees its gradients after each step, and DeepSpeed keeps them.
    resident = sum(state) - (0 if layout.zero else state.gradients) if layout.shares_devices else 0
    one_copy = not (layout.vllm or layout.zero or models.lora_rank) and element == 4 and layout.shares_devices
    sampler = 0 if one_copy else policy.parameters * element / layout.sampler_tensor
    per_token = policy.kv_elements * layout.cache_bytes / min(layout.sampler_tensor, policy.kv_heads)
    least = workload.context * per_token

    lacking = 0.0
    if layout.vllm and device.is_gpu:
        cache = layout.sampler_share * device.memory - sampler - _VLLM_WORKSPACE
        lacking, cache = max(0, least - cache), max(cache, least)
        sampling = cache + _VLLM_WORKSPACE
    else:
        room: float = defaults.VLLM_CPU_CACHE_BYTES if layout.vllm else defaults.TORCH_CPU_CACHE_BYTES
        if device.is_gpu:
            room = defaults.TORCH_CACHE_SHARE * (device.memory - device.runtime_bytes - resident - sampler)
        at_once = [batch.rollouts for batch in (*workload.profiles, *workload.evaluations)]
        at_once += [phase.sampled.rollouts * min(phase.steps, layout.staleness + 1) for phase in workload.phases]
        rows = min(layout.max_samples, max(at_once))
        cache = max(least, min(room, rows * least))
        # Logits, probabilities and their running sums.
        sampling = cache + 3 * 4 * policy.vocabulary * cache / least
    # On a CPU the torch sampler decodes with a second, reordered copy of the weights.
    reordered = 0 if device.is_gpu or layout.vllm else 4 * policy.weights_read(1)
    awake = sampler if layout.shares_devices and not (layout.vllm and device.is_gpu) else 0
    if layout.shares_devices and layout.streams:
        awake = sampler + sampling

    generation = device.runtime_bytes + resident + sampler + sampling + reordered
    frozen = models.held_teacher or (policy if models.reference else None)
    assessment = device.runtime_bytes + sum(state) + awake + (head + _gathered(frozen, layout) if frozen else 0)
    training = device.runtime_bytes + sum(state) + awake + kept + head + gathered
    # ZeRO-3 alone divides the weights as they are read. Otherwise a rank first loads all that it computes with.
    loaded = 0 if layout.zero == 3 and layout.tensor == layout.expert == 1 else held_share(models, layout)
    loading = device.runtime_bytes + state.reference + state.teacher + models.parameters * loaded * element
    peak = max(generation, assessment, training, loading)
    needed = peak
    if not device.is_gpu:
        # The heap keeps what training freed. A checkpoint's copy reuses it, and lives on while sampling resumes.
        heap = max(state.gradients + kept, reordered)
        floor = device.runtime_bytes + resident + host + sampler + max(sampling, head)
        saved = models.saved_bytes
        needed = floor + heap
        # The copy is made only where there is room for it.
        peak = floor + max(heap, saved + reordered) if needed + 2 * saved < device.memory else needed
    parts = state._asdict() | {
        "activations": kept + head + gathered,
        "sampler weights": sampler + reordered,
        "KV cache": cache,
        "offloaded to the host": host,
    }
    short = max(0, needed - device.memory, lacking)
    return Memory(generation, assessment, training, peak, short, cache / per_token, parts)
