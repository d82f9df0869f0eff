"""Activation checkpointing, from which as many layers are spared as the device is measured to have room for."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from sgpo_core.modeling.device_memory import GpuMemory
from sgpo_core.modeling.model import text_body
from sgpo_core.modeling.tree import PrefixTree
from sgpo_core.training.packing import Example
from sgpo_core.training.policy import Policy

# Of the device, for the allocator's gaps and for all that is not a tensor.
_HEADROOM = 0.15
# An update that outgrows the measured one by more than this is measured itself.
_MOST_GROWTH = 1.25


class _Size(NamedTuple):
    """The memory of an update grows no faster than the fastest of these."""

    tokens: int
    """The distinct ones of a micro-batch."""
    attended: int
    """Attention copies a shared prefix for each sequence."""
    overlap: int
    """2 if the gradient of one micro-batch is held beside the activations of another, and else 1."""


class _Measurement(NamedTuple):
    size: _Size
    update_bytes: int
    """What an update took at its peak with every layer recomputed, beyond what was there before."""
    layer_bytes: int


class Recomputation:
    """Running out of memory within a collective would hang the other ranks, so nothing is tried that might not fit.

    Instead, an update that recomputes every layer is measured, since its backward pass shows what a layer would keep.
    The gradient is the same whichever layers are recomputed.
    """

    def __init__(self, policy: Policy, device: GpuMemory | None) -> None:
        """With no device to measure, every layer is always recomputed."""
        for model in filter(None, (policy.model, policy.critic)):
            # transformers renamed this within the releases that we support.
            enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
            enable({"use_reentrant": False, "context_fn": lambda: (nullcontext(), self._recomputing())})
        for layer in layers_of(policy):
            # Layers only checkpoint while training. Their parts stay in evaluation mode, so dropout stays off.
            layer.training = True
        self._layers, self._device = layers_of(text_body(policy.model)), device
        self._measured: _Measurement | None = None
        self._layer_bytes: list[int] | None = None
        self._spared = 0

    @property
    def share(self) -> float:
        """Of the policy's layers, those that are recomputed."""
        return 1 - self._spared / len(self._layers) if self._spared else 1

    @contextmanager
    def fitted_to(self, parts: Sequence[Sequence[Sequence[Example]]], least: Callable[[int], int]) -> Iterator[None]:
        """Around an update on this rank's micro-batches of each optimizer step. `least` is the minimum over ranks."""
        if (device := self._device) is None:
            yield
            return
        sizes = [_size(batch, min(len(batches), 2)) for batches in parts for batch in batches]
        # A layer that is recomputed gathers its weights again, so all ranks must spare the same ones.
        fitting = least(self._fitting_layers(device, sizes))
        # Every change costs ZeRO-3 its order of prefetching, so the number rises only after a measurement.
        self._spare(min(fitting, self._spared or fitting))
        if self._spared:
            yield
            return
        before, self._layer_bytes = device.in_tensors(), []
        device.most_in_tensors()
        yield
        layer_bytes, self._layer_bytes = max(self._layer_bytes, default=0), None
        self._measured = _Measurement(max(sizes), device.most_in_tensors() - before, layer_bytes)

    def _fitting_layers(self, device: GpuMemory, sizes: Sequence[_Size]) -> int:
        if (measured := self._measured) is None or measured.layer_bytes <= 0:
            return 0
        growth = max(1, *(now / then for size in sizes for now, then in zip(size, measured.size, strict=True)))
        if growth > _MOST_GROWTH:
            return 0
        room = (device.free() - _HEADROOM * device.total()) / growth - measured.update_bytes
        return max(0, min(len(self._layers), int(room / measured.layer_bytes)))

    def _spare(self, count: int) -> None:
        """The last layers, whose activations the backward pass frees first."""
        self._spared = count
        for place, layer in enumerate(reversed(self._layers)):
            layer.training = place >= count

    @contextmanager
    def _recomputing(self) -> Iterator[None]:
        if self._device is None or self._layer_bytes is None:
            yield
            return
        before = self._device.in_tensors()
        try:
            yield
        finally:  # torch stops a layer with an exception, once it has all that the backward pass needs.
            self._layer_bytes.append(self._device.in_tensors() - before)


def layers_of(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def _size(batch: Sequence[Example], overlap: int) -> _Size:
    tree = PrefixTree.of([example.inputs for example in batch])
    return _Size(len(tree.tokens), sum(map(len, tree.branches())), overlap)
