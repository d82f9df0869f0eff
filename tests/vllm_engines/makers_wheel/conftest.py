"""The makers' wheel of the version that `[gpu]` installs. `PlainWorker` stands in for its GPU kernels."""

import logging
import os
import sys
from pathlib import Path

import pytest
import torch
from vllm_engines.in_process import become_rank, first_ranks, start_sampler

from sgpo_core.modeling.model import ModelSpec

sys.path.insert(0, str(Path(sys.prefix, "supported")))
# With no visible device, vLLM takes Triton although it finds no driver.
os.environ.update(VLLM_TARGET_DEVICE="cpu", TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")


@pytest.fixture(scope="session", autouse=True)
def _platform_without_kernels(tmp_path_factory):
    # The two versions would overwrite each other's cache.
    os.environ["VLLM_CACHE_ROOT"] = str(tmp_path_factory.mktemp("cache"))
    become_rank(tmp_path_factory.mktemp("rank"))
    from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
    from vllm.platforms.cpu import CpuPlatform

    # This would ask for kernels, and turn off what only GPUs have, such as asynchronous scheduling.
    CpuPlatform.check_and_update_config = lambda *_: None
    CpuPlatform.is_sleep_mode_available = lambda _: True
    torch.accelerator.empty_cache = lambda: None
    # On newer processors vLLM would repack weights with its CPU kernels. On a GPU it leaves them as they are.
    torch.cpu._is_avx512_bf16_supported = torch.cpu._is_amx_tile_supported = lambda: False
    TritonExperts._supports_current_device = staticmethod(lambda: True)
    logging.getLogger("vllm").propagate = True


@pytest.fixture(scope="session")
def tiny(tiny):
    return lambda name="llama", seed=0: first_ranks(tiny(name, seed))


@pytest.fixture(scope="session")
def start():
    """A sampler with the options that it has on a GPU, but for those that need one."""

    def started(folder, precision="float32", compilation_config=None, **options):
        own = {"worker_cls": "vllm_engines.makers_wheel.worker.PlainWorker", "enforce_eager": True, "block_size": 16}
        own["compilation_config"] = {"custom_ops": ["none"], **(compilation_config or {})}
        return start_sampler(ModelSpec(str(folder), "cuda", precision), **own | options)

    return started
