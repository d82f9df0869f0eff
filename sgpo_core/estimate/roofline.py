"""Work, depth and time of each part of a step."""

from dataclasses import dataclass, field, replace
from functools import lru_cache
from math import ceil

from sgpo_core.config.defaults import CPU_FULL_BATCH, GPU_FULL_BATCH, draft_length
from sgpo_core.estimate.architecture import Architecture
from sgpo_core.estimate.cluster import Cluster, Device
from sgpo_core.estimate.layout import Parallelism
from sgpo_core.estimate.memory import held_share
from sgpo_core.estimate.passes import Stretches, passes_within_bound, stretches
from sgpo_core.estimate.workload import BatchShape, Models

# Assumed for an offloaded optimizer: the link to each GPU, and the host's memory bandwidth for a whole node.
_HOST_LINK, _HOST_BANDWIDTH = 25e9, 100e9
# vLLM's Python, measured on a CPU: for each sampled token, on every rank of a replica, and for each layer of a sync.
_TOKEN_SECONDS, _SYNC_LAYER_SECONDS = 33e-6, 9e-3
# Assumed: the bytes a second that vLLM gives back as it sleeps and maps again as it wakes.
_REMAPPING = 25e9
# AdamW reads a weight, its gradient and two moments, and writes three of them back.
_ADAMW_BYTES = 28
_OF_A_SAMPLER = ("vllm", "samplers", "sampler_tensor", "element_bytes", "fp8_cache", "draft_tokens")


@dataclass(frozen=True)
class Part:
    work: float = 0.0
    """FLOPs, on all devices together."""
    depth: float = 0.0
    causes: dict[str, float] = field(default_factory=dict)
    """Seconds, by what bounds them."""
    passes: float = 0.0
    """The sampler's, one after another."""

    @property
    def seconds(self) -> float:
        return sum(self.causes.values())

    def __add__(self, other: "Part") -> "Part":
        causes = {name: self.causes.get(name, 0) + other.causes.get(name, 0) for name in self.causes | other.causes}
        return Part(self.work + other.work, self.depth + other.depth, causes, self.passes + other.passes)

    def __mul__(self, times: float) -> "Part":
        causes = {name: seconds * times for name, seconds in self.causes.items()}
        return Part(self.work * times, self.depth * times, causes, self.passes * times)


def generation(
    model: Architecture, step: BatchShape, layout: Parallelism, cluster: Cluster, cache_tokens: float, steps: int = 1
) -> Part:
    """Of this many steps at once, or one after another where sampling is continuous."""
    batch, window = replace(step, prompts=step.prompts * steps), min(steps, layout.staleness + 1)
    # vLLM pages its cache, and the torch sampler reserves the longest answer for every row.
    answer = batch.answers.mean if layout.vllm else batch.answers.at(1)
    rows = ceil(step.rollouts * window / layout.replicas)
    slots = max(1, min(rows, layout.max_samples, int(cache_tokens / (batch.prompt_tokens + answer))))
    fewest = passes_within_bound(step, steps, layout.staleness) if steps > window else 0
    own = stretches(batch.answers, batch.rollouts, layout.replicas, slots, fewest)
    return _decoding(model, batch, Parallelism(**{name: getattr(layout, name) for name in _OF_A_SAMPLER}), cluster, own)


@lru_cache(4096)  # The search tries many learners beside each sampler.
def _decoding(model: Architecture, batch: BatchShape, layout: Parallelism, cluster: Cluster, own: Stretches) -> Part:
    device, tensor, element = cluster.device, layout.sampler_tensor, layout.element_bytes
    flops = device.flops * tensor / _slowdown(device, element)
    # What a row attends to in one pass, on average.
    keys = batch.answers.pairs(batch.prompt_tokens) / batch.answers.mean
    cache = keys * model.kv_elements * layout.cache_bytes / min(tensor, model.kv_heads) / device.bandwidth
    prompts, prompt = max(1, batch.prompts / layout.replicas), batch.prompt_tokens
    total = Part(causes={"compute": model.forward(prompts * prompt, prompts * prompt * (prompt + 1) / 2, 0) / flops})
    full = GPU_FULL_BATCH if device.is_gpu else CPU_FULL_BATCH
    for alive, passes in own:
        drafted = draft_length(ceil(alive), layout.draft_tokens, full)
        gain = layout.tokens_per_pass(batch.draft_gains, drafted)
        # The torch sampler drafts only likely tokens, of which about half are accepted.
        fed = alive * (1 + drafted if layout.vllm else min(1 + drafted, 2 * gain - 1))
        rejected = (fed - alive * gain) * layout.replicas
        compute = model.forward(fed, 0 if device.is_gpu else fed * keys, fed) / flops
        reading = model.weights_read(fed) * element / tensor / device.bandwidth
        # A GPU hides the shorter of the two, and vLLM prepares the next pass meanwhile. A CPU does all in turn.
        causes = {
            "compute": compute * (compute >= reading or not device.is_gpu),
            "memory bandwidth": reading * (compute < reading or not device.is_gpu) + alive * cache,
            "latency": model.layers * device.layer_seconds,
            "communication": model.layers * 4 * cluster.gather_seconds(fed * model.width * element, tensor),
        }
        host = alive * gain * _TOKEN_SECONDS * layout.vllm
        if not device.is_gpu or host > sum(causes.values()):
            causes = ({} if device.is_gpu else causes) | {"vLLM's host time": host}
        wasted = model.forward(rejected, rejected * keys, rejected)
        total += Part(wasted, model.depth(batch.longest), causes, 1) * (passes / gain)
    return total + Part(model.forward(*batch.counts))


def reference_pass(models: Models, batch: BatchShape, layout: Parallelism, cluster: Cluster) -> Part:
    """With the pass that gives the old log-probs of all mini-batches but the first."""
    if not (passes := models.reference + 1 - 1 / models.mini_batches):
        return Part()
    work = models.policy.forward(*batch.counts)
    seconds = _passes(models.policy, batch, work, 1, layout, cluster)
    return Part(work, models.policy.depth(batch.longest), seconds) * passes


def teacher_pass(models: Models, batch: BatchShape | None, layout: Parallelism, cluster: Cluster) -> Part:
    """A server's is counted as if the learner's devices made it."""
    if not (batch and (teacher := models.teacher)):
        return Part()
    work, divided = teacher.forward(*batch.counts), replace(layout, tensor=1, pipeline=1, context=1, expert=1)
    seconds = _passes(teacher, batch, work, 1, divided, cluster)
    gathering = cluster.gather_seconds(teacher.parameters * layout.element_bytes, layout.learners)
    seconds["communication"] += (not models.teacher_is_served) * _share(batch, divided)[1] * gathering
    return Part(work, teacher.depth(batch.longest), seconds)


def training_flops(model: Architecture, counts: tuple[float, float, float], frozen: bool, checkpointing: bool) -> float:
    """A backward pass is two forward passes, or one through a frozen weight. Checkpointing repeats the layers."""
    tokens, pairs, logits = counts
    passes = 2 if frozen else 3
    return model.forward(tokens * (passes + checkpointing), pairs * (3 + checkpointing), logits * passes)


def training(models: Models, batch: BatchShape, layout: Parallelism, cluster: Cluster) -> list[Part]:
    """One part for each trained model. The first also pays for the optimizer and for ZeRO."""
    parts = []
    for model, is_policy in ((models.policy, True), (models.critic, False)):
        if model is not None:
            tokens, pairs, logits = batch.counts
            frozen, passes = is_policy and bool(models.lora_rank), 3 + layout.checkpointing
            work = training_flops(model, (tokens, pairs, logits * is_policy), frozen, layout.checkpointing)
            # On H100s, the adapters' small products take as long as the frozen weights save.
            timed = training_flops(model, (tokens, pairs, logits * is_policy), False, layout.checkpointing)
            seconds = _passes(model, batch, timed if cluster.device.is_gpu else work, passes, layout, cluster)
            parts.append(Part(work, passes * model.depth(batch.longest), seconds))
    micro_batches = ceil(_share(batch, layout)[1] / models.mini_batches)
    parts[0] += Part(causes=_update(models, micro_batches, layout, cluster)) * models.mini_batches
    return [part * models.updates for part in parts]


def weight_sync(models: Models, layout: Parallelism, cluster: Cluster) -> Part:
    """With vLLM's sleep before the update, and its waking after it."""
    whole, device = models.policy.parameters * layout.element_bytes, cluster.device
    if not (device.is_gpu or layout.vllm or layout.zero or models.lora_rank):
        return Part()
    size = 4 * models.trained_parameters if models.lora_rank and device.is_gpu else whole
    holders = layout.learners if layout.zero == 3 else layout.tensor * layout.pipeline * layout.expert
    same_split = layout.schedule == "co-located" and layout.tensor > 1 and layout.zero < 3
    moving = 0.0 if same_split else cluster.gather_seconds(size, holders)
    if not layout.shares_devices:
        moving += cluster.gather_seconds(size, cluster.devices)
    # Written once, and read on both sides for a checksum.
    causes = {"communication": moving, "memory bandwidth": 4 * size / device.bandwidth}
    causes["vLLM's host time"] = models.policy.layers * _SYNC_LAYER_SECONDS * layout.vllm
    if layout.vllm and device.is_gpu and layout.shares_devices and not layout.streams:
        # No sync brings LoRA's frozen weights back, so they wait on the host.
        parked = 2 * whole / layout.sampler_tensor / _HOST_LINK if models.lora_rank else 0
        causes["sleeping and waking"] = layout.sampler_share * device.memory / _REMAPPING + parked
    return Part(causes=causes)


def _slowdown(device: Device, element: int) -> int:
    """A GPU's rate is for bfloat16, and float32 does without its tensor cores."""
    return 15 if device.is_gpu and element == 4 else 1


def _share(batch: BatchShape, layout: Parallelism) -> tuple[float, int]:
    """The busiest data rank's tokens and micro-batches. A rollout is never split among data ranks."""
    total = batch.counts[0]
    tokens = min(total, max(total / layout.data, batch.longest))
    return tokens, max(1, ceil(tokens / max(layout.micro_batch_tokens, batch.longest)))


def _passes(
    model: Architecture, batch: BatchShape, work: float, passes: int, layout: Parallelism, cluster: Cluster
) -> dict[str, float]:
    device, (tokens, micro_batches) = cluster.device, _share(batch, layout)
    compute = work * tokens / batch.counts[0] * layout.data / layout.learners / device.flops
    compute *= _slowdown(device, layout.element_bytes)
    layers, element = model.layers / layout.pipeline, layout.element_bytes
    hidden = tokens / micro_batches / layout.context * model.width * element
    keys = tokens / micro_batches * model.kv_elements / model.layers * element / layout.tensor
    stride = layout.tensor * layout.context
    # In each layer: two all-reduces, a ring of keys and values, and two all-to-alls.
    exchange = 4 * cluster.gather_seconds(hidden, layout.tensor)
    exchange += cluster.gather_seconds(keys, layout.context, layout.tensor)
    exchange += 2 * cluster.gather_seconds(hidden * model.active_experts / layout.tensor, layout.expert, stride)
    exchange = layers * exchange + cluster.gather_seconds(hidden, layout.pipeline, stride)
    # The two halves of a backward pass share one exchange.
    talking = exchange * micro_batches * max(1, passes - 1)
    return {
        "compute": compute,
        "latency": passes * micro_batches * layers * device.layer_seconds,
        "communication": talking,
        "pipeline bubbles": (compute + talking) * (layout.pipeline - 1) / micro_batches,
    }


def _update(models: Models, micro_batches: int, layout: Parallelism, cluster: Cluster) -> dict[str, float]:
    held, ranks = held_share(models, layout), layout.data * layout.context
    trained, element = models.trained_parameters * held, layout.element_bytes

    def ring(size: float) -> float:
        return cluster.gather_seconds(size, ranks, layout.tensor)

    # Gradients travel in float32. Once they are split, that happens after every micro-batch.
    talking = ring(4 * trained) * (micro_batches if layout.zero >= 2 else 1)
    if layout.zero == 3:
        talking += 2 * micro_batches * ring(models.parameters * held * element)
    else:
        talking += ring(trained * (element if layout.zero else 4))
    own = models.trained_parameters / layout.learners if layout.zero else trained
    if layout.offload and cluster.device.is_gpu:
        copying = (4 * micro_batches + element) / _HOST_LINK
        stepping = own * (copying + _ADAMW_BYTES * cluster.per_node / _HOST_BANDWIDTH)
        return {"communication": talking, "offload": stepping}
    return {"communication": talking, "memory bandwidth": own * _ADAMW_BYTES / cluster.device.bandwidth}
