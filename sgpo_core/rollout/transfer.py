"""Carries weights from a learner to samplers in other processes: through files, or through vLLM's NCCL group.

A route is JSON, since it may go to a server: {"folder": …}, or {"address", "port", "members", "tensors"}.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sgpo_core.errors import InputError
from sgpo_core.modeling.model import NamedTensors
from sgpo_core.modeling.tensor_files import TensorReader, write_tensors
from sgpo_core.rollout.checksums import checksum

Route = dict[str, Any]


class Transfer:
    """One end. Each of its methods leaves in `digests` a checksum of each tensor that passed through it."""

    def __init__(self, member: int) -> None:
        """The sender is member 0."""
        self._member = member
        self._group: tuple[object, Any] | None = None
        self.digests: dict[str, int] = {}

    def send(self, route: Route, weights: NamedTensors) -> None:
        if "folder" in route:
            write_tensors(Path(route["folder"]), "model", self._summed(weights))
            return
        for _, tensor in self._summed(weights):
            self._broadcast(route, tensor.contiguous())

    def receive(self, route: Route) -> Iterator[tuple[str, Tensor]]:
        if "folder" not in route:
            empty = partial(torch.empty, dtype=getattr(torch, route["precision"]), device="cuda")
            return self._summed((name, self._broadcast(route, empty(shape))) for name, shape in route["tensors"])
        if not Path(route["folder"]).is_dir():
            raise InputError(f"The sampler does not see {route['folder']}. The store must be on a disk that it shares.")
        return self._summed(TensorReader(Path(route["folder"]), "model").items())

    def _summed(self, tensors: NamedTensors) -> Iterator[tuple[str, Tensor]]:
        self.digests = {}
        for name, tensor in tensors:
            self.digests[name] = checksum(tensor).digest
            yield name, tensor

    def _broadcast(self, route: Route, tensor: Tensor) -> Tensor:
        meeting = route["address"], route["port"]
        if self._group is None or self._group[0] != meeting:
            from vllm.distributed.weight_transfer.nccl_common import stateless_init_process_group

            if self._group:
                self._group[1].destroy()
            device = torch.cuda.current_device()
            self._group = meeting, stateless_init_process_group(*meeting, self._member, route["members"], device)
        self._group[1].broadcast(tensor, src=0, stream=torch.cuda.current_stream())
        return tensor
