"""Ranks the layouts that fit, and finds the smallest change that helps where none does."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from math import ceil, floor

from sgpo_core.estimate import roofline
from sgpo_core.estimate.cluster import PRESETS, Cluster
from sgpo_core.estimate.forecast import Forecast, forecast
from sgpo_core.estimate.layout import SPLIT_SCHEDULES, Parallelism, obstacles
from sgpo_core.estimate.memory import estimate_memory, model_state
from sgpo_core.estimate.workload import Workload

_DEGREES = (1, 2, 4, 8, 16)
# A layout that is recommended leaves this share of a device free, for fragments and for the estimate's own error.
_HEADROOM = 0.1
_LORA_RANK = 32
LORA = (f"train.lora_rank={_LORA_RANK}", "train.lr=1e-5")
_MOST_GPUS = 4096


def rank_layouts(workload: Workload, own: Parallelism, cluster: Cluster) -> list[Forecast]:
    """Fastest first: the best degrees for each schedule and set of techniques. `own` gives what is not searched."""
    best: dict[object, Forecast] = {}
    for layout in _fitting(workload, own, cluster):
        found, kind = forecast(workload, layout, cluster), (layout.schedule, *layout.techniques)
        if kind not in best or found.seconds < best[kind].seconds:
            best[kind] = found
    return sorted(best.values(), key=lambda found: (found.seconds, found.memory.training))


def leanest(workload: Workload, own: Parallelism, cluster: Cluster) -> Parallelism:
    """The layout of the kind that sgpo runs that is least short of memory."""
    lean = replace(own, learners=cluster.devices, samplers=cluster.devices, schedule="co-located", checkpointing=True)
    lean = replace(lean, micro_batch_tokens=min(own.micro_batch_tokens, ceil(workload.context)))
    if lean.degrees.obstacle(cluster.devices):
        lean = replace(lean, context=1, tensor=1, expert=1)
    if cluster.device.is_gpu:
        lean = replace(lean, zero=3, offload=True)
    layouts = _samplers(workload, lean, cluster)
    return min(layouts, key=lambda layout: estimate_memory(workload, layout, cluster).short)


def with_lora(workload: Workload) -> Workload:
    return replace(workload, models=replace(workload.models, lora_rank=_LORA_RANK))


def remedies(workload: Workload, own: Parallelism, cluster: Cluster) -> list[str]:
    """Single changes that make the run fit. Those that need no other hardware come first."""

    def fits(changed: Workload, on: Cluster) -> bool:
        return not estimate_memory(changed, leanest(changed, own, on), on).short

    models, found = workload.models, []
    if models.reference and fits(replace(workload, models=replace(models, reference=False)), cluster):
        found.append("--set train.kl=0, which drops the reference model")
    if models.held_teacher and fits(replace(workload, models=replace(models, teacher_is_served=True)), cluster):
        found.append("--set teacher.server=URL, with the teacher on a vLLM server")
    if not models.lora_rank and fits(with_lora(workload), cluster):
        found.append(f"--set {' --set '.join(LORA)}, which trains adapters only")
    shorter = (workload.context / 2**halvings for halvings in (1, 2, 3))
    if context := next((size for size in shorter if fits(replace(workload, context=size), cluster)), None):
        found.append(f"a sampling.max_tokens that keeps a prompt and its answer within {int(context):,} tokens")
    if not cluster.device.is_gpu:
        own, cluster = Parallelism(), Cluster(PRESETS["h100"])
        if fits(workload, cluster):
            return [*found, "--cluster h100 --gpus 1"]
    larger = (device for device in PRESETS.values() if device.memory > 1.1 * cluster.device.memory)
    if device := next((device for device in larger if fits(workload, replace(cluster, device=device))), None):
        found.append(f"--cluster {device.name.lower()} --gpus {cluster.devices}")
    for gpus in (2**power for power in range(_MOST_GPUS.bit_length()) if 2**power > cluster.devices):
        more = cluster.resized(gpus)
        if fits(workload, more):
            return [*found, f"{gpus} × {more.device.name}" + (f" in {more.nodes} nodes" if more.nodes > 1 else "")]
    return found


def _fitting(workload: Workload, own: Parallelism, cluster: Cluster) -> Iterator[Parallelism]:
    devices = cluster.devices
    splits = sorted({devices * eighths // 8 for eighths in (2, 4, 6)} - {0}) if cluster.device.is_gpu else []
    for learners in (devices, *splits):
        shared = learners == devices
        pools = replace(own, learners=learners, samplers=devices if shared else devices - learners)
        pools = replace(pools, schedule="co-located" if shared else SPLIT_SCHEDULES[0])
        found = _learners(workload, pools, cluster)
        if not shared:
            # Pools of their own do not limit each other, so only the fastest few learners matter, and one that runs.
            found = found[:3] + [learner for learner in found[3:] if not obstacles(learner, workload.models)][:1]
        for learner in found:
            for layout in _samplers(workload, learner, cluster):
                if estimate_memory(workload, layout, cluster).short:
                    continue
                schedules = SPLIT_SCHEDULES if not shared else [layout.shared_schedule]
                for scheduled in (replace(layout, schedule=schedule) for schedule in schedules):
                    yield replace(scheduled, max_staleness=scheduled.staleness)


def _learners(workload: Workload, pools: Parallelism, cluster: Cluster) -> list[Parallelism]:
    """The fastest that fits, for each set of techniques."""
    models, policy, gpu = workload.models, workload.models.policy, cluster.device.is_gpu
    best: dict[tuple[str, ...], tuple[float, Parallelism]] = {}
    degrees = _DEGREES if gpu else (1,)
    for tensor, pipeline, context, expert in product(degrees, degrees, degrees[:3], degrees):
        data, left = divmod(pools.learners, tensor * pipeline * context)
        if left or tensor > cluster.per_node or policy.kv_heads % tensor or pipeline > policy.layers:
            continue
        if data % expert or (policy.experts or 1) % expert:
            continue
        split = replace(pools, tensor=tensor, pipeline=pipeline, context=context, expert=expert)
        # A pipeline accumulates whole gradients, so it goes with ZeRO-1 at most.
        stages = range(2 if pipeline > 1 else 4) if data * context > 1 else range(1 + gpu)
        for zero, sequence in product(stages, (False, True)[: 1 + (tensor > 1)]):
            for layout in _savings(workload, replace(split, zero=zero, sequence=sequence), cluster):
                seconds = sum(part.seconds for part in roofline.training(models, workload.busiest, layout, cluster))
                if (kind := tuple(layout.techniques)) not in best or seconds < best[kind][0]:
                    best[kind] = seconds, layout
    return [layout for _, layout in sorted(best.values(), key=lambda pair: pair[0])]


def _savings(workload: Workload, layout: Parallelism, cluster: Cluster) -> Iterator[Parallelism]:
    """Ways to make a learner fit, each with the largest micro-batch that does. Only a run turns checkpointing off."""
    can_offload = bool(layout.zero) and cluster.device.is_gpu
    runnable = not obstacles(replace(layout, sampler_tensor=1), workload.models)
    for offload, checkpointing in product((False, True)[: 1 + can_offload], sorted({layout.checkpointing, True})):
        for shrink in (1, 2, 4, 8):
            tokens = max(1, layout.micro_batch_tokens // shrink)
            saving = replace(layout, offload=offload, checkpointing=checkpointing, micro_batch_tokens=tokens)
            if estimate_memory(workload, saving, cluster).training <= (1 - _HEADROOM) * cluster.device.memory:
                yield saving
                if not runnable:
                    return
                break


def _samplers(workload: Workload, learner: Parallelism, cluster: Cluster) -> Iterator[Parallelism]:
    """vLLM gets what the learner's state leaves."""
    device, share = cluster.device, learner.sampler_share
    if learner.vllm and device.is_gpu:
        resident = sum(model_state(workload.models, learner)) if learner.shares_devices else 0
        share = max(1, floor(20 * (1 - _HEADROOM - (resident + device.runtime_bytes) / device.memory))) / 20
    for tensor in _DEGREES if learner.vllm and device.is_gpu else (1,):
        if tensor <= cluster.per_node and learner.samplers % tensor == 0 == workload.models.policy.kv_heads % tensor:
            yield replace(learner, sampler_tensor=tensor, sampler_share=share)
