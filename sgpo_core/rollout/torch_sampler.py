"""The built-in sampler, for a CPU, CUDA or MPS."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers import PreTrainedModel

from sgpo_core.config.defaults import MAX_SAMPLES
from sgpo_core.modeling.adapter_files import read_adapter
from sgpo_core.modeling.cpu import decoding_layout
from sgpo_core.modeling.model import NamedTensors, is_packed, text_parameters
from sgpo_core.rollout.batch import DecodeBatch
from sgpo_core.rollout.checksums import Checksum, checksum, digests_of, verify
from sgpo_core.rollout.plain import generate_group
from sgpo_core.rollout.sampler import Decoding, Request, Rollout, longest_first


class TorchSampler:
    def __init__(self, model: PreTrainedModel, max_samples: int = MAX_SAMPLES, draft_tokens: int = 0) -> None:
        self.model, self.slots, self.passes = model, max_samples, 0
        self.draft_tokens = draft_tokens if is_packed(model) else 0
        self.spared_bytes = 0
        """Free memory of a GPU that the KV cache leaves to a learner."""
        self._version = 0
        self._batches: dict[Decoding, DecodeBatch] = {}
        self._unpacked: dict[int, tuple[Request, Decoding]] = {}
        """Requests for a model that takes the plain path, one group at a time."""
        self._layout: ExitStack | None = None

    @property
    def busy(self) -> bool:
        return bool(self._batches or self._unpacked)

    def add(self, requests: Mapping[int, Request], decoding: Decoding) -> None:
        if not is_packed(self.model):
            self._unpacked |= {number: (request, decoding) for number, request in requests.items()}
        elif requests:
            if decoding not in self._batches:
                self._batches[decoding] = DecodeBatch(
                    self.model, decoding, self.slots, self.spared_bytes, self.draft_tokens
                )
            some_wait = sum(len(request.seeds) for request in requests.values()) > self.slots
            self._batches[decoding].add(longest_first(requests) if some_wait else requests)

    def abort(self, requests: Collection[int]) -> None:
        for batch in self._batches.values():
            batch.abort(requests)
        for number in requests:
            self._unpacked.pop(number, None)
        self._free_finished()

    def step(self) -> list[Rollout]:
        if self._layout is None:
            self._layout = ExitStack()
            self._layout.enter_context(decoding_layout(self.model))
        ended = [rollout for batch in self._batches.values() for rollout in batch.step(self._version)]
        self.passes += len(self._batches)
        if self._unpacked:
            number = next(iter(self._unpacked))
            ended = generate_group(self.model, number, *self._unpacked.pop(number), self._version)
            self.passes += max(len(rollout.tokens) for rollout in ended)
        self._free_finished()
        return ended

    @contextmanager
    def without_drafts(self) -> Iterator[None]:
        most, self.draft_tokens = self.draft_tokens, 0
        yield
        self.draft_tokens = most

    def sleep(self) -> None:
        """Its weights are small beside the learner's, and may be the same ones. Only their reordered copy goes."""
        if self._layout:
            self._layout.close()
        self._layout = None

    def load_weights(self, weights: NamedTensors, version: int) -> None:
        own, sent = dict(self.model.named_parameters()), {}

        def summed() -> Iterator[tuple[str, Tensor]]:
            for name, tensor in weights:
                if not _same(tensor, own[name]):
                    sent[name] = checksum(tensor := tensor.to(own[name].dtype))
                yield name, tensor

        held = self.copy_weights(summed(), version)
        verify(digests_of(sent), digests_of(held))

    @torch.no_grad()
    def copy_weights(self, weights: NamedTensors, version: int) -> dict[str, Checksum]:
        """Returns the checksums of all that it then holds, for the caller to verify, but for tensors that it shares."""
        self.load_adapter(None, version)
        own, held = dict(text_parameters(self.model)), {}
        for name, tensor in weights:
            if not _same(tensor, parameter := own.pop(name)):
                held[name] = checksum(parameter.copy_(tensor))
        return held | {name: checksum(left_out) for name, left_out in own.items()}

    def load_adapter(self, folder: Path | None, version: int) -> None:
        self.sleep()
        for name, module in list(self.model.named_modules()):
            if isinstance(module, _Adapted):
                self.model.set_submodule(name, module.layer)
        for name, down, up in read_adapter(folder, self.model.dtype) if folder else ():
            self.model.set_submodule(name, _Adapted(self.model.get_submodule(name), down, up))
        self._version = version

    def _free_finished(self) -> None:
        self._batches = {decoding: batch for decoding, batch in self._batches.items() if batch.busy}
        if not self.busy:
            self.sleep()


def _same(tensor: Tensor, other: Tensor) -> bool:
    """A learner that trains this very model has nothing to send."""
    return tensor.data_ptr() == other.data_ptr()


class _Adapted(nn.Module):
    def __init__(self, layer: Any, down: Tensor, up: Tensor) -> None:
        super().__init__()
        self.layer, self._down, self._up = layer, down.to(layer.weight.device), up.to(layer.weight.device)

    def forward(self, inputs: Tensor) -> Tensor:
        layer, rows = self.layer, inputs.flatten(0, -2)
        weight = layer.weight.T if isinstance(layer, nn.Linear) else layer.weight
        # The change joins the product's float32 sum. Added to a rounded output, a small one would vanish.
        output: Tensor = torch.addmm(linear(linear(rows, self._down), self._up), rows, weight).unflatten(
            0, inputs.shape[:-1]
        )
        return output if layer.bias is None else output + layer.bias
