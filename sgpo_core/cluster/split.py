"""A sampler and a learner on separate devices, behind the methods of one worker group."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, cast

from sgpo_core.cluster.layout import Base, Layout
from sgpo_core.cluster.network import address_towards, free_port, reaches_other_hosts
from sgpo_core.cluster.nodes import OTHER_NODES
from sgpo_core.cluster.remote import RemoteEngines
from sgpo_core.errors import FirstFailure, InputError, SgpoError
from sgpo_core.rollout.sampler import Decoding, Request, Rollouts
from sgpo_core.rollout.server_client import ServerClient
from sgpo_core.rollout.server_sampler import ServerSampler
from sgpo_core.training.groups import Group, Update
from sgpo_core.training.options import UpdateOptions


class SplitEngines:
    """`sample` may run in one thread while `update` or `save` runs in another."""

    def __init__(self, layout: Layout, base: Base, logs: Path) -> None:
        self._layout, self._base, self._logs, self._failure = layout, base, logs, FirstFailure()
        self.scratch: Callable[[], Path] = lambda: Path(mkdtemp(dir=logs))
        """Makes an empty folder that the sampler sees too."""
        self._adapted: str | None = None
        """The folder of the weights under the adapter, while only the adapter is sent."""
        self._adapter_files = ExitStack()
        self._sampler: RemoteEngines | ServerSampler
        if server := layout.server:
            client = ServerClient(server.url, server.timeout_seconds, server.retries, layout.max_samples, self._failure)
            self._sampler = ServerSampler(client, base.folder, base.name, base.lora_rank)
        else:
            side = replace(layout, learner=None, part=range(layout.ranks - layout.samplers, layout.ranks))
            self._sampler = RemoteEngines(side, base, logs, self._failure)

    def use_weights(self, folder: str, adapter: str | None = None, version: int = 0) -> None:
        self._sampler.use_weights(folder, adapter, version)

    def rehearse_sync(self) -> None:
        self._sampler.rehearse_sync()
        if isinstance(self._sampler, ServerSampler) and self._base.lora_rank:
            from sgpo_core.modeling.model import ModelSpec
            from sgpo_core.training.lora import write_trial_adapter

            spec = ModelSpec(self._base.folder, trust_remote_code=self._base.trust_remote_code)
            with self._shared_folder() as folder:
                write_trial_adapter(folder, spec, self._base.lora_rank)
                self.use_weights(spec.folder, str(folder))
            self.use_weights(spec.folder)

    def sample(self, requests: Sequence[Request], decoding: Decoding) -> Rollouts:
        return self._sampler.sample(requests, decoding)

    def start_training(self, options: UpdateOptions, state: tuple[Path | None, Path] | None, version: int) -> None:
        if isinstance(self._sampler, ServerSampler):
            self._sampler.require_training()
        self._learner.start_training(options, state, version)
        sends_adapter = self._layout.sends_adapter(self._base, options.lora_rank)
        self._adapted = (options.start or self._base.folder) if sends_adapter else None
        self.sync(version)

    def update(self, groups: Sequence[Group], step: int) -> Update:
        return cast(Update, self._learner.update(groups, step))

    def sync(self, version: int) -> None:
        if self._adapted:
            # A server may read an adapter's files again for as long as it samples with it.
            with self._adapter_files.pop_all():
                folder = self._adapter_files.enter_context(self._shared_folder())
                self._learner.send_adapter(folder)
                self.use_weights(self._adapted, str(folder), version)
            return
        with self._shared_folder() as folder:
            if self._nccl_route:
                sent, received = self._broadcast(self._nccl_route, version)
            else:
                route = {"folder": str(folder)}
                sent, received = self._learner.send_weights(route), self._sampler.receive_weights(route, version)
        if any(digests != sent for digests in received):
            raise SgpoError("The weight sync failed: what reached the sampler differs from what the learner sent.")

    def reward_scores(self, folder: str, inputs: Sequence[dict[str, list[int]]]) -> tuple[list[float], int]:
        ranks = self._sampler if isinstance(self._sampler, RemoteEngines) else self._learner
        return ranks.reward_scores(folder, inputs)

    def save(self, weights: Path | None, optimizer: Path, in_background: bool) -> Future[None]:
        return self._learner.save(weights, optimizer, in_background)

    def close(self) -> None:
        self._sampler.close()
        self._adapter_files.close()
        if "_learner" in vars(self):
            self._learner.close()

    @cached_property
    def _learner(self) -> RemoteEngines:
        """It starts only when training does, so profiling and evaluation need the sampler alone."""
        side = replace(self._layout, sampler=None, part=range(self._layout.ranks - self._layout.samplers))
        return RemoteEngines(side, self._base, self._logs, self._failure)

    @contextmanager
    def _shared_folder(self) -> Iterator[Path]:
        # A new folder each time, since a network file system may cache the files of an old one.
        folder = self.scratch().absolute()
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def _broadcast(self, route: dict[str, Any], version: int) -> tuple[dict[str, int], list[dict[str, int]]]:
        with ThreadPoolExecutor(1, "transfer") as thread:
            sent = thread.submit(self._learner.send_weights, route)
            try:
                received = self._sampler.receive_weights(route, version)
            except BaseException as error:
                # Or the learner would wait in the broadcast for ever.
                self._failure.report(error)
                raise
            return sent.result(), received

    @cached_property
    def _nccl_route(self) -> dict[str, Any] | None:
        layout, sampler = self._layout, self._sampler
        if layout.transfer == "files" or layout.device != "cuda" or not find_spec("vllm"):
            return None
        receivers, address, reachable = layout.samplers, OTHER_NODES.get().address, True
        if isinstance(sampler, ServerSampler):
            receivers, address = sampler.receivers(), address_towards(sampler.host)
            reachable = sampler.shares_this_host() or reaches_other_hosts(address, layout.nodes)
        if receivers and reachable:
            meeting = {"address": address, "port": free_port(address), "members": 1 + receivers}
            return meeting | {"precision": layout.precision, "tensors": self._learner.weight_shapes()}
        if layout.transfer == "nccl":
            needs = "NCCL_SOCKET_IFNAME, and no tunnel, for a server on another host" if receivers else "a CUDA server"
            raise InputError(f'resources.transfer="nccl" needs {needs}.')
        return None
