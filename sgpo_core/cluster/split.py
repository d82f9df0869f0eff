"""A sampler and a learner on separate devices, behind the methods of one worker group."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from sgpo_core.cluster.alarm import Alarm
from sgpo_core.cluster.layout import Base, Layout
from sgpo_core.cluster.network import address_towards, free_port, reaches_other_hosts
from sgpo_core.cluster.nodes import OTHER_NODES
from sgpo_core.cluster.remote import RemoteEngines
from sgpo_core.cluster.server import ServerEngine
from sgpo_core.errors import InputError, SgpoError
from sgpo_core.rollout.sampler import Decoding, Request, Rollouts
from sgpo_core.training.groups import Group, Update
from sgpo_core.training.options import UpdateOptions


class SplitEngines:
    """`sample` may run in one thread while `update` or `save` runs in another."""

    def __init__(self, layout: Layout, base: Base, logs: Path) -> None:
        self._layout, self._base, self._logs, self._alarm = layout, base, logs, Alarm()
        self.scratch: Callable[[], Path] = lambda: Path(mkdtemp(dir=logs))
        """Makes an empty folder that the sampler sees too."""
        self._learner: RemoteEngines | None = None
        self._nccl: dict[str, Any] | None = None
        self._adapted: str | None = None
        """The folder of the weights under the adapter, while only the adapter is sent."""
        self._sampler: RemoteEngines | ServerEngine
        if layout.server:
            self._sampler = ServerEngine(layout.server, base, layout.max_samples, self._alarm)
        else:
            self._sampler = RemoteEngines(layout.sampling_side(), base, logs, self._alarm)

    def use_weights(self, folder: str, adapter: str | None = None, version: int = 0) -> None:
        self._sampler.use_weights(folder, adapter, version)

    def rehearse_sync(self) -> None:
        if isinstance(self._sampler, RemoteEngines):
            self._sampler.rehearse_sync()
        else:
            with self._shared_folder() as folder:
                self._sampler.rehearse_sync(folder)

    def sample(self, requests: Sequence[Request], decoding: Decoding) -> Rollouts:
        return self._sampler.sample(requests, decoding)

    def start_training(self, options: UpdateOptions, state: tuple[Path | None, Path] | None, version: int) -> None:
        """The learner starts only now, so profiling and evaluation need the sampler alone."""
        if isinstance(self._sampler, ServerEngine):
            self._sampler.require_training()
        self._learner = self._learner or RemoteEngines(
            self._layout.learning_side(), self._base, self._logs, self._alarm
        )
        self._learner.start_training(options, state, version)
        sends_adapter = self._layout.sends_adapter(self._base, options.lora_rank)
        self._adapted = (options.start or self._base.folder) if sends_adapter else None
        if not sends_adapter:
            self._nccl = self._nccl or self._nccl_route()
        self.sync(version)

    def update(self, groups: Sequence[Group], step: int) -> Update:
        return self._training().update(groups, step)

    def sync(self, version: int) -> None:
        if self._adapted:
            with self._shared_folder() as folder:
                self._training().send_adapter(folder)
                self._sampler.use_weights(self._adapted, str(folder), version)
            return
        sent, received = self._broadcast(self._nccl, version) if self._nccl else self._pass_files(version)
        if any(digests != sent for digests in received):
            raise SgpoError("The weight sync failed: what reached the sampler differs from what the learner sent.")

    def judge(self, folder: str, inputs: Sequence[dict[str, list[int]]]) -> tuple[list[float], int]:
        return (self._sampler if isinstance(self._sampler, RemoteEngines) else self._training()).judge(folder, inputs)

    def save(self, weights: Path | None, optimizer: Path, in_background: bool) -> Future[None]:
        return self._training().save(weights, optimizer, in_background)

    def close(self) -> None:
        self._sampler.close()
        if self._learner:
            self._learner.close()

    def _training(self) -> RemoteEngines:
        assert self._learner is not None, "start_training comes first"
        return self._learner

    @contextmanager
    def _shared_folder(self) -> Iterator[Path]:
        # A new folder each time, since a network file system may cache the files of an old one.
        folder = self.scratch().absolute()
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def _pass_files(self, version: int) -> tuple[dict[str, int], list[dict[str, int]]]:
        with self._shared_folder() as folder:
            route = {"folder": str(folder)}
            return self._training().send_weights(route), self._sampler.receive_weights(route, version)

    def _broadcast(self, route: dict[str, Any], version: int) -> tuple[dict[str, int], list[dict[str, int]]]:
        with ThreadPoolExecutor(1, "transfer") as thread:
            sent = thread.submit(self._training().send_weights, route)
            try:
                received = self._sampler.receive_weights(route, version)
            except BaseException as error:
                # Or the learner would wait in the broadcast for ever.
                self._alarm.ring(error)
                raise
            return sent.result(), received

    def _nccl_route(self) -> dict[str, Any] | None:
        layout = self._layout
        if layout.transfer == "files" or layout.device != "cuda" or not find_spec("vllm"):
            return None
        if not (receivers := self._sampler.receivers()):
            if layout.transfer == "nccl":
                raise InputError('resources.transfer="nccl" needs a sampler on CUDA GPUs.')
            return None
        server = self._sampler if isinstance(self._sampler, ServerEngine) else None
        address = address_towards(server.host) if server else OTHER_NODES.get().address
        if server and not server.shares_this_host() and not reaches_other_hosts(address, layout.nodes):
            if layout.transfer == "nccl":
                raise InputError(
                    'resources.transfer="nccl" to a server on another host needs NCCL_SOCKET_IFNAME, and no tunnel.'
                )
            return None
        meeting = {"address": address, "port": free_port(address), "members": 1 + receivers}
        return meeting | {"precision": layout.precision, "tensors": self._training().weight_shapes()}
