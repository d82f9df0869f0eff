"""The built-in sampler, for a CPU, CUDA or MPS."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers import PreTrainedModel

from sgpo_core.config.defaults import MAX_SAMPLES
from sgpo_core.modeling.adapter_files import read_adapter
from sgpo_core.modeling.cpu import decoding_layout
from sgpo_core.modeling.model import NamedTensors, is_packed
from sgpo_core.rollout.batch import DecodeBatch
from sgpo_core.rollout.checksums import checksum, verify
from sgpo_core.rollout.plain import generate_group
from sgpo_core.rollout.sampler import Decoding, Request, Rollouts


class TorchSampler:
    def __init__(self, model: PreTrainedModel, max_samples: int = MAX_SAMPLES) -> None:
        self.model = model
        self._max_samples = max_samples
        self._version = 0

    def sample(self, requests: Sequence[Request], decoding: Decoding) -> Rollouts:
        if not requests:
            return
        with decoding_layout(self.model):
            if is_packed(self.model):
                batch = DecodeBatch(self.model, requests, decoding, self._max_samples, self._version)
                while batch.busy:
                    yield from batch.step()
            else:
                for place, request in enumerate(requests):
                    yield from generate_group(self.model, place, request, decoding, self._version)

    @torch.no_grad()
    def load_weights(self, weights: NamedTensors, version: int) -> None:
        self.load_adapter(None, self._version)
        own = dict(self.model.named_parameters())
        sent = {}
        for name, tensor in weights:
            # A learner that trains this very model has nothing to send.
            if tensor.data_ptr() == own[name].data_ptr():
                del own[name]
            else:
                tensor = tensor.to(own[name].dtype)
                own[name].copy_(tensor)
                sent[name] = checksum(tensor)
        verify(sent, {name: checksum(tensor) for name, tensor in own.items()})
        self._version = version

    def load_adapter(self, folder: Path | None, version: int) -> None:
        for name, module in list(self.model.named_modules()):
            if isinstance(module, _Adapted):
                self.model.set_submodule(name, module.layer)
        for name, down, up in read_adapter(folder, self.model.dtype) if folder else ():
            self.model.set_submodule(name, _Adapted(self.model.get_submodule(name), down, up))
        self._version = version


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
