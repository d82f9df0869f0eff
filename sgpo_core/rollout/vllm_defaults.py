"""What vLLM starts with, unless `resources.vllm` or the environment says otherwise."""

import os
from collections.abc import Mapping
from copy import deepcopy
from typing import Any, get_args

from vllm.config.lora import MaxLoRARanks

from sgpo_core.config.defaults import VLLM_CPU_CACHE_BYTES, VLLM_GPU_SAMPLES, VLLM_SHARE_BESIDE_LEARNER
from sgpo_core.errors import InputError

# FlashInfer and DeepGEMM compile kernels with nvcc on first use, and a rented host often has none, or an older one.
_ENVIRONMENT_WITHOUT_NVCC = {
    "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER": "0",
    "VLLM_USE_DEEP_GEMM": "0",
}
# In their nested form, over which vLLM lets a user's `moe_backend` or `gdn_prefill_backend` win.
_OPTIONS_WITHOUT_NVCC = {
    "compilation_config": {"pass_config": {"fuse_allreduce_rms": False}},
    "kernel_config": {"moe_backend": "triton"},
    "additional_config": {"gdn_prefill_backend": "triton"},
}
_ON_A_GPU = {
    "gpu_memory_utilization": VLLM_SHARE_BESIDE_LEARNER,
    "max_num_seqs": VLLM_GPU_SAMPLES,
    "enable_sleep_mode": True,
    # That cache caps torch's allocator for the whole process, and the learner lives here too.
    "enable_extensible_kv_cache": False,
    **_OPTIONS_WITHOUT_NVCC,
}
_ON_A_CPU = {
    "enforce_eager": True,
    # A prompt that is split over two steps crashes the CPU build's seeded sampling.
    "enable_chunked_prefill": False,
    "kv_cache_memory_bytes": VLLM_CPU_CACHE_BYTES,
}


def default_environment() -> None:
    for name, value in _ENVIRONMENT_WITHOUT_NVCC.items():
        os.environ.setdefault(name, value)


def with_defaults(options: Mapping[str, Any], on_gpu: bool, context: int, lora_rank: int | None) -> dict[str, Any]:
    defaults: dict[str, Any] = {"max_model_len": context, "enable_prefix_caching": True, "disable_log_stats": True}
    # An image encoder would need the tokenizer, and memory.
    defaults["language_model_only"] = True
    if lora_rank:
        defaults |= {"enable_lora": True, "max_lora_rank": _slot_rank(lora_rank)}
    # vLLM takes a number as the mode of compilation.
    if isinstance(mode := options.get("compilation_config"), int):
        options = {**options, "compilation_config": {"mode": mode}}
    return _merged(deepcopy(defaults | (_ON_A_GPU if on_gpu else _ON_A_CPU)), options)


def _merged(defaults: dict[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """Setting one entry of a table keeps the defaults of its others."""
    tables = (name for name in defaults if isinstance(defaults[name], dict) and isinstance(options.get(name), dict))
    return {**defaults, **options, **{name: _merged(defaults[name], options[name]) for name in tables}}


def _slot_rank(rank: int) -> int:
    """vLLM has room for adapters of a few ranks only, and pads others with zeros."""
    ranks: tuple[int, ...] = get_args(MaxLoRARanks)
    if rank > max(ranks):
        raise InputError(f'vLLM takes a LoRA rank of {max(ranks)} at most. Lower it, or set resources.sampler="torch".')
    return min(slot for slot in ranks if slot >= rank)
