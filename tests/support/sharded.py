"""What `on_ranks` has DeepSpeed's ranks do. It is imported once, by the process that they are all forked from."""

import gc
import os
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from unittest.mock import patch

os.environ["DS_ACCELERATOR"] = "cpu"

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from sgpo_core.errors import SgpoError
from sgpo_core.modeling.model import ModelSpec, load_model, mapped_model
from sgpo_core.training import deepspeed_backend
from sgpo_core.training import learner as learners
from sgpo_core.training.checkpoint import Saver
from support.learners import state
from support.memory import CountedMemory

# Each rank would import these for itself as it starts.
_LATE = "peft", "torch.utils.cpp_extension", "deepspeed.module_inject.auto_ep_layer", "torch._inductor.compile_fx"
for late in _LATE:
    import_module(late)
# DeepSpeed collects garbage dozens of times as it starts.
gc.freeze()

_THRESHOLDS = ("param_persistence_threshold", "max_reuse_distance", "max_live_parameters", "prefetch_bucket_size")


def train(model, memory, options, steps, folder):
    """Saves its state in `trained`. Then it takes the last step again from `half`, and saves that in `resumed`."""
    learner, updates = _learner(model, memory, options), []
    with torch.compiler.set_stance(force_backend="aot_eager"):
        for number, groups in enumerate(steps, 1):
            before = state(learner) if not any(group.mixed for group in groups) else None
            updates.append(learner.update(groups, number))
            if before and not updates[-1].metrics["trained_tokens"]:
                torch.testing.assert_close(state(learner), before, atol=0, rtol=0)
        Saver(learner).save(folder / "trained", folder / "trained", in_background=True).result()
        synced = {name: tensor.clone() for name, tensor in learner.weights()}
        learner.load(folder / "half", folder / "half")
        learner.update(steps[-1], len(steps))
    Saver(learner).save(folder / "resumed", folder / "resumed", in_background=False)
    learner.close()
    return updates, synced


def train_in_bfloat16(model, memory, options, groups, broken, folder):
    """Returns a step's metrics, its state before and after a resume, and the error that the broken groups raise."""
    learner = _learner(model, memory, options, "bfloat16")
    metrics, first = learner.update(groups, 1).metrics, state(learner)
    Saver(learner).save(folder, folder, in_background=False)
    learner.close()
    torch.distributed.barrier()
    learner = _learner(model, memory, options, "bfloat16")
    learner.load(folder, folder)
    again, refusal = state(learner), ""
    try:
        learner.update(broken, 2)
    except SgpoError as error:
        refusal = str(error)
    learner.close()
    return metrics, first, again, refusal


def frozen_shares(model, memory, options, groups):
    """What this rank holds of the reference's and the teacher's bytes in bfloat16 after a step, and its metrics."""
    learner = _learner(model, memory, options, "bfloat16")
    metrics, frozen = learner.update(groups, 1).metrics, (learner._reference, learner._teacher)
    held = [sum(own.to_local().nbytes for own in each.parameters()) for each in frozen]
    learner.close()
    return [own / 2 / each.model.num_parameters() for own, each in zip(held, frozen, strict=True)], metrics


def train_as_if_large(model, precision, memory, options, steps, spare=None):
    """Under ZeRO-3 with its thresholds scaled down. `spare` is each rank's room beyond its last update's peak."""
    with ExitStack() as stack:
        stack.enter_context(patch.object(deepspeed_backend, "_config", partial(_scaled, deepspeed_backend._config)))
        if spare:
            device = stack.enter_context(CountedMemory(0))
            stack.enter_context(patch.object(learners, "GpuMemory", lambda _: device))
        learner, recomputed = _learner(model, memory, options, precision, _Watched), []
        for number, groups in enumerate(steps, 1):
            if spare:
                device.capacity, device.peak = (device.peak + spare[torch.distributed.get_rank()]) / 0.85, 0
            learner.update(groups, number)
            if spare:
                recomputed.append(learner._recomputation.share)
    result = {
        "filled": spare and device.peak / device.capacity,
        "recomputed": recomputed,
        "state": state(learner),
        "whole": [name for name, p in learner._policy.named_parameters() if p.ds_numel > 100 and p.numel()],
        "kept": learner._backend.most_kept,
    }
    shards = [StorageWeakRef(parameter.ds_tensor.untyped_storage()) for parameter in learner._policy.parameters()]
    learner.close()
    del learner
    gc.collect()
    return result | {"shards_alive": sum(not shard.expired() for shard in shards)}


def _learner(folder, memory, options, precision="float32", backend=deepspeed_backend.DeepSpeedBackend):
    spec = ModelSpec(str(folder), precision=precision)
    model = load_model(spec) if options.lora_rank else mapped_model(spec)
    return learners.Learner(model, spec, options, memory, partial(backend, spec=spec, memory=memory))


def _scaled(make_config, *arguments):
    config = make_config(*arguments)
    config["zero_optimization"] |= {f"stage3_{name}": 100 for name in _THRESHOLDS} | {"sub_group_size": 5000}
    return config


class _Watched(deepspeed_backend.DeepSpeedBackend):
    """Counts the layers' gathered weights that are still in memory at the end of a forward pass."""

    most_kept = 0

    def forward(self, *arguments):
        gathered = []

        def note(layer, _):
            if layer.weight.ds_numel > 100:
                gathered.append(StorageWeakRef(layer.weight.untyped_storage()))

        layers = [layer for layer in self.module.model.base_model.modules() if isinstance(layer, torch.nn.Linear)]
        with ExitStack() as hooks:
            for layer in layers:
                hooks.enter_context(layer.register_forward_pre_hook(note))
            scores = super().forward(*arguments)
        assert gathered
        self.most_kept = max(self.most_kept, sum(not storage.expired() for storage in gathered))
        return scores
