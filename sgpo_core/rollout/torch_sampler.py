"""The built-in sampler, for a CPU, CUDA or MPS."""

from collections.abc import Sequence

import torch
from transformers import PreTrainedModel

from sgpo_core.modeling.cpu import decoding_layout
from sgpo_core.modeling.model import NamedTensors, is_packed
from sgpo_core.rollout.batch import DecodeBatch
from sgpo_core.rollout.checksums import Checksums
from sgpo_core.rollout.plain import generate_group
from sgpo_core.rollout.sampler import Decoding, Request, Rollouts


class TorchSampler:
    def __init__(self, model: PreTrainedModel, max_samples: int = 256) -> None:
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
        own = dict(self.model.named_parameters())
        sent = Checksums()
        for name, tensor in weights:
            # A learner that trains this very model has nothing to send.
            if tensor.data_ptr() == own[name].data_ptr():
                del own[name]
            else:
                tensor = tensor.to(own[name].dtype)
                own[name].copy_(tensor)
                sent.add(name, tensor)
        sent.verify(Checksums(own.items()))
        self._version = version

    def sleep(self) -> None:
        """The KV cache is freed after each call, and the weights are small beside the learner's."""

    def close(self) -> None:
        del self.model
