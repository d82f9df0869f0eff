"""Breaks vLLM's weight sync in several ways, and prints what the sampler made of each."""

import os
import sys
from pathlib import Path
from unittest.mock import patch

import torch
from vllm.lora.layers import RowParallelLinearWithLoRA

from sgpo_core.errors import SgpoError
from sgpo_core.modeling.model import ModelSpec, load_model
from sgpo_core.rollout import vllm_weights
from sgpo_core.rollout.vllm_sampler import VllmSampler
from sgpo_core.training.lora import write_trial_adapter

base, other, scratch = sys.argv[1:]
torch.distributed.init_process_group("gloo", init_method=f"file://{scratch}/rendezvous", rank=0, world_size=1)
# Later vLLMs choose this backend themselves.
sampler = VllmSampler(ModelSpec(base), 64, 1, {"model_impl": "transformers"}, 2)
[worker] = sampler._llm.collective_rpc(lambda worker: worker.model_runner)
reload, adapter = worker.reload_weights, Path(scratch, "adapter")
write_trial_adapter(adapter, ModelSpec(base), 2)


def attempt(name, action):
    try:
        action()
        print(f"outcome {name}: synced", flush=True)
    except SgpoError as error:
        print(f"outcome {name}: {error}", flush=True)


def reloading(change):
    """Alters the tensors on their way into vLLM."""
    return patch.object(worker, "reload_weights", lambda weights_iterator, **_: reload(change(dict(weights_iterator))))


def rows_swapped(weights):
    return ((name, tensor.flip(0) if "o_proj" in name else tensor) for name, tensor in weights.items())


def tensors_swapped(weights):
    return ((n.replace("gate_", "up_") if "gate_" in n else n.replace("up_", "gate_"), t) for n, t in weights.items())


def sync(folder=other):
    sampler.load_weights(load_model(ModelSpec(folder)).named_parameters(), 1)


with patch.object(worker, "reload_weights", lambda weights_iterator, **_: list(weights_iterator)):
    attempt("ignored", sync)
    attempt("ignored in the rehearsal", sampler.rehearse_sync)
for change in (rows_swapped, tensors_swapped):
    with reloading(change):
        attempt(change.__name__, sampler.rehearse_sync)
    sync(base)
attempt("sound rehearsal", sampler.rehearse_sync)
with patch.object(vllm_weights, "_repack", id):
    attempt("stale head", sync)
attempt("sound", sync)
with patch.object(RowParallelLinearWithLoRA, "set_lora", lambda *_: None):
    attempt("half an adapter", lambda: sampler.load_adapter(adapter, 1))
attempt("sound adapter", lambda: sampler.load_adapter(adapter, 1))
os._exit(0)
