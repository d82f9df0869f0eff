"""Breaks vLLM's weight sync in two ways, and prints what the sampler made of each."""

import os
import sys
from unittest.mock import patch

import torch

from sgpo_core.errors import SgpoError
from sgpo_core.modeling.model import ModelSpec, load_model
from sgpo_core.rollout import vllm_sampler

base, other, rendezvous = sys.argv[1:]
torch.distributed.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=0, world_size=1)
sampler = vllm_sampler.VllmSampler(ModelSpec(base), 64, 1, {})


def sync():
    try:
        sampler.load_weights(load_model(ModelSpec(other)).named_parameters(), 1)
        print("outcome: synced", flush=True)
    except SgpoError as error:
        print(f"outcome: {error}", flush=True)


with patch.object(sampler, "_reload", list):
    sync()
with patch.object(vllm_sampler, "repack_tied_head", id):
    sync()
sync()
os._exit(0)
