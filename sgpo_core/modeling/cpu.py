"""All tuning that is specific to the CPU."""

import ctypes
import os
import platform
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sgpo_core.cores import usable_cores

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4

# Below this many weights a layer stays in the cache, and oneDNN's cost per call outweighs its gain.
_SMALLEST_REORDERED = 2**16
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")

_Forward = Callable[[Tensor], Tensor]


def limit_threads() -> None:
    """torch counts the host's cores, and under a container's quota its threads would wait on each other."""
    if "OMP_NUM_THREADS" not in os.environ and torch.get_num_threads() > usable_cores():
        torch.set_num_threads(usable_cores())


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    if count == (before := torch.get_num_threads()):
        # vLLM's CPU build warns at any call to set them.
        yield
        return
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def reuse_freed_memory() -> None:
    """By default glibc gives activations back to the kernel, and faults them in again at the next layer."""
    _set_allocator({_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: 2**31 - 1})


def return_freed_memory() -> None:
    """For a rank that gathers whole tensors. The gaps that they leave in a heap would outgrow its own share."""
    _set_allocator({_M_MMAP_MAX: 2**15, _M_MMAP_THRESHOLD: 2**19, _M_TRIM_THRESHOLD: 2**24})


def _set_allocator(options: dict[int, int]) -> None:
    if platform.libc_ver()[0] == "glibc":
        for option, value in options.items():
            ctypes.CDLL(None).mallopt(option, value)


def decoding_layout(model: nn.Module) -> AbstractContextManager[None]:
    """Runs linear layers on a copy of the weights in oneDNN's own layout.

    A plain product rearranges the weight on every call, which is most of its cost when there are few rows.
    """

    def forward_of(layer: nn.Linear) -> _Forward:
        return partial(_linear, torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), 64), layer.bias)

    return _linear_layers_as(model, forward_of)


def training_products(model: nn.Module) -> AbstractContextManager[None]:
    """Runs linear layers through oneDNN, since torch's default library is slower on AMD's processors."""
    apply: Callable[..., Tensor] = _Product.apply
    return _linear_layers_as(model, lambda layer: lambda rows: apply(rows, layer.weight, layer.bias))


def product(rows: Tensor, weight: Tensor) -> Tensor:
    """`rows @ weight.T`, without a gradient."""
    return _linear(weight, None, rows) if _gains(weight) else rows @ weight.T


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weight)
        return _linear(weight, bias, rows)

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), flat, needs = ctx.saved_tensors, d_output.flatten(0, -2), ctx.needs_input_grad
        return (
            _linear(weight.T, None, d_output) if needs[0] else None,
            _linear(rows.flatten(0, -2).T, None, flat.T) if needs[1] else None,
            flat.sum(0) if needs[2] else None,
        )


@contextmanager
def _linear_layers_as(model: nn.Module, forward_of: Callable[[nn.Linear], _Forward]) -> Iterator[None]:
    layers = [module for module in model.modules() if type(module) is nn.Linear and _gains(module.weight)]
    try:
        for layer in layers:
            vars(layer)["forward"] = forward_of(layer)
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


def _gains(weight: Tensor) -> bool:
    return _HAS_ONEDNN and weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= _SMALLEST_REORDERED


def _linear(weight: Tensor, bias: Tensor | None, rows: Tensor) -> Tensor:
    output: Tensor = torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    return output
