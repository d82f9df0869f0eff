"""Carries weights from a learner to samplers in other processes: by broadcast, over NCCL or gloo, or through files.

A route is JSON, since it may go to a server: {"meeting", "members", "tensors"}, or {"folder"}.
"""

import os
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, distributed

from sgpo_core.errors import InputError
from sgpo_core.modeling.model import NamedTensors
from sgpo_core.modeling.tensor_files import TensorReader, write_model
from sgpo_core.rollout.checksums import Checksum, checksum, digests_of, recorded

Route = dict[str, Any]

_TIMEOUT = timedelta(minutes=5)


class BrokenTransfer(RuntimeError):
    """The other end is gone."""


class Transfer:
    """One end."""

    def __init__(self, member: int, device: torch.device) -> None:
        """The sender is member 0."""
        self._member, self._device = member, device
        self._group: tuple[str, Any] | None = None

    def send(self, route: Route, weights: NamedTensors) -> dict[str, int]:
        """Returns the digests of what it sent."""
        sent: dict[str, Checksum] = {}
        if "folder" in route:
            write_model(Path(route["folder"]), recorded(weights, sent))
        else:
            tensors = self._broadcast(route, ((name, tensor.contiguous()) for name, tensor in weights))
            sent = {name: checksum(tensor) for name, tensor in tensors}
        return digests_of(sent)

    def receive(self, route: Route) -> Iterator[tuple[str, Tensor]]:
        folder = Path(route["folder"]) if "folder" in route else Path(route["meeting"]).parent
        if not folder.is_dir():
            raise InputError(f"The sampler does not see {folder}. The store must be on a disk that it shares.")
        if "folder" in route:
            return iter(TensorReader(folder, "model").items())
        empty = partial(torch.empty, device=self._device)
        return self._broadcast(route, ((n, empty(shape, dtype=getattr(torch, t))) for n, shape, t in route["tensors"]))

    def _broadcast(self, route: Route, tensors: NamedTensors) -> Iterator[tuple[str, Tensor]]:
        """Yields each tensor once it has passed. The next one travels while the caller works on it."""
        travelling: deque[tuple[str, Tensor, Any]] = deque()

        def arrived() -> tuple[str, Tensor]:
            name, tensor, work = travelling.popleft()
            with self._breaking():
                work.wait(_TIMEOUT)
            return name, tensor

        for name, tensor in tensors:
            with self._breaking():
                if self._group is None or self._group[0] != route["meeting"]:
                    self._leave()
                    self._group = route["meeting"], self._join(route)
                travelling.append((name, tensor, self._group[1].broadcast(tensor, 0)))
            if len(travelling) > 1:
                yield arrived()
        if travelling:
            yield arrived()

    @contextmanager
    def _breaking(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self._leave()
            raise BrokenTransfer(f"The weight transfer broke off: {error}") from error

    def _join(self, route: Route) -> Any:
        """A group beside torch's default one, which holds the ranks of one side only."""
        c10d: Any = distributed
        place = c10d.FileStore(route["meeting"], route["members"]), self._member, route["members"]
        place[0].set_timeout(_TIMEOUT)
        if self._device.type == "cuda":
            options = c10d.ProcessGroupNCCL.Options()
            options._timeout = _TIMEOUT
            # By default a time-out ends the process, and a learner must outlive its samplers.
            with patch.dict(os.environ, TORCH_NCCL_ASYNC_ERROR_HANDLING="2"):
                return c10d.ProcessGroupNCCL(*place, options)
        gloo = c10d.ProcessGroupGloo
        options, interface = gloo._Options(), os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
        # Only a server lacks the variable, and one on another host gets files.
        device = gloo.create_device(interface=interface) if interface else gloo.create_device(hostname="127.0.0.1")
        options._devices, options._timeout = [device], _TIMEOUT
        return gloo(*place, options)

    def _leave(self) -> None:
        if self._group:
            self._group[1].abort()
        self._group = None


def describe(tensors: NamedTensors) -> list[tuple[str, list[int], str]]:
    """A route's "tensors"."""
    return [(name, list(tensor.shape), str(tensor.dtype).removeprefix("torch.")) for name, tensor in tensors]
