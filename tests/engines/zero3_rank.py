"""A ZeRO-3 rank whose thresholds are scaled down, so that it treats a tiny model as it would a large one."""

import gc
import sys
from contextlib import ExitStack
from functools import partial

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from sgpo_core.modeling.model import ModelSpec, mapped_model
from sgpo_core.training import deepspeed_backend
from sgpo_core.training.learner import Learner
from sgpo_core.training.options import MemoryOptions

THRESHOLDS = ("param_persistence_threshold", "max_reuse_distance", "max_live_parameters", "prefetch_bucket_size")
own_config = deepspeed_backend._config


def scaled_down(*arguments):
    config = own_config(*arguments)
    config["zero_optimization"] |= {f"stage3_{name}": 100 for name in THRESHOLDS} | {"sub_group_size": 5000}
    return config


class Watched(deepspeed_backend.DeepSpeedBackend):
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


def train(folder, precision, options, steps, checkpointing):
    spec, memory = ModelSpec(folder, precision=precision), MemoryOptions(30, checkpointing, zero_stage=3)
    backend = partial(Watched, spec=spec, memory=memory)
    learner = Learner(mapped_model(spec), spec, options, memory, backend)
    for number, groups in enumerate(steps, 1):
        learner.update(groups, number)
    result = {
        "state": {name: tensor.clone() for name, tensor in (*learner.master_weights(), *learner.optimizer_state())},
        "whole": [name for name, p in learner._policy.named_parameters() if p.ds_numel > 100 and p.numel()],
        "kept": learner._backend.most_kept,
    }
    shards = [StorageWeakRef(parameter.ds_tensor.untyped_storage()) for parameter in learner._policy.parameters()]
    learner.close()
    del learner
    gc.collect()
    return result | {"shards_alive": sum(not shard.expired() for shard in shards)}


if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), sys.argv[2]
    deepspeed_backend._config = scaled_down
    torch.distributed.init_process_group("gloo", init_method=f"file://{folder}/meeting", rank=rank, world_size=2)
    cases = torch.load(f"{folder}/cases.pt", weights_only=False)
    torch.save([train(*case) for case in cases], f"{folder}/{rank}.pt")
