"""All tuning that is specific to the CPU."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from sgpo_core.cores import usable_cores

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4

# Below this many weights a layer stays in the cache, and oneDNN's cost per call outweighs its gain.
_SMALLEST_REORDERED = 2**16


def limit_threads() -> None:
    """torch counts the host's cores, and under a container's quota its threads would wait on each other."""
    if "OMP_NUM_THREADS" not in os.environ and torch.get_num_threads() > usable_cores():
        torch.set_num_threads(usable_cores())


def reuse_freed_memory() -> None:
    """By default glibc gives activations back to the kernel, and faults them in again at the next layer."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


@contextmanager
def decoding_layout(model: nn.Module) -> Iterator[None]:
    """Runs linear layers on a copy of the weights in oneDNN's own layout.

    A plain product rearranges the weight on every call, which is most of its cost when there are few rows.
    """
    usable = torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")
    layers = [module for module in model.modules() if usable and type(module) is nn.Linear and _gains(module.weight)]
    try:
        for layer in layers:
            weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), 64)
            vars(layer)["forward"] = partial(_linear, weight, layer.bias)
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


def _gains(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= _SMALLEST_REORDERED


def _linear(weight: Tensor, bias: Tensor | None, rows: Tensor) -> Tensor:
    output: Tensor = torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    return output
