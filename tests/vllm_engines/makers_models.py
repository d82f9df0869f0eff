"""Syncs the model classes of vLLM's own wheel, and prints the outcomes. That wheel has no CPU kernels to sample."""

import os
import sys
from pathlib import Path
from unittest.mock import Mock, patch

import torch
from vllm import EngineArgs, __version__
from vllm.config import set_current_vllm_config
from vllm.distributed import destroy_model_parallel, ensure_model_parallel_initialized, init_distributed_environment
from vllm.model_executor.layers.fused_moe.experts import cpu_moe
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.reload.inplace import reload_weights
from vllm.model_executor.models import registry
from vllm.platforms.cpu import CpuPlatform

from sgpo_core.errors import SgpoError
from sgpo_core.modeling.model import ModelSpec, load_model
from sgpo_core.rollout import vllm_sampler
from support.pictures import without_pictures


class ModelWithoutEngine:
    """Stands in for `LLM` and its one worker."""

    device = torch.device("cpu")

    def __init__(self, **arguments):
        # This check asks for kernels.
        with patch.object(CpuPlatform, "check_and_update_config"):
            self.config = EngineArgs(**arguments, worker_cls="none").create_engine_config()
        self.model_config = self.config.model_config
        with set_current_vllm_config(self.config):
            init_distributed_environment(1, 0, local_rank=0, backend="gloo")
            # A mixture of experts needs a group that a dense model does not make.
            destroy_model_parallel()
            ensure_model_parallel_initialized(1, 1)
            self.model = get_model(vllm_config=self.config)

    def get_model(self):
        return self.model

    def reload_weights(self, weights_iterator):
        with set_current_vllm_config(self.config):
            reload_weights(self.config, self.model, weights_iterator, None, True)

    def collective_rpc(self, function, args=()):
        return [function(self, *args)]

    @property
    def llm_engine(self):
        return Mock(vllm_config=self.config, **{"engine_core.engine_core.batch_queue": None})


def hooks_run(folder):
    """ZeRO-3 gathers weights in forward hooks."""
    model, calls = load_model(ModelSpec(folder)), []
    model.base_model.set_attn_implementation("eager")
    model.base_model.register_forward_pre_hook(lambda *_: calls.append(1))
    model.base_model(torch.tensor([[1, 2]]))
    return bool(calls)


without_pictures()
registry._run_in_subprocess = lambda inspect: inspect()
scratch, *folders = sys.argv[1:]
# As vLLM's CPU worker does.
torch.accelerator.empty_cache = lambda: None
# On newer processors vLLM would repack weights with its CPU kernels. On a GPU it leaves them as they are.
torch.cpu._is_avx512_bf16_supported = torch.cpu._is_amx_tile_supported = lambda: False
cpu_moe.cpu_prepack_moe_weight = lambda weight, isa: weight
torch.distributed.init_process_group("gloo", init_method=f"file://{scratch}/rendezvous", rank=0, world_size=1)
print(f"outcome version: {__version__}")
for folder in folders:
    with patch.object(vllm_sampler, "LLM", ModelWithoutEngine):
        sampler = vllm_sampler.VllmSampler(ModelSpec(folder, precision="bfloat16"), 64, 1, {}, None)
    try:
        sampler.rehearse_sync()
        outcome = "synced" if hooks_run(folder) else "the learner's hooks do not run"
    except SgpoError as error:
        outcome = str(error)
    print(f"outcome {Path(folder).name}: {outcome}", flush=True)
os._exit(0)
