"""A sampler and a learner on separate devices, behind the methods of one worker group."""

import shutil
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from tempfile import mkdtemp
from typing import TYPE_CHECKING, Any

from sgpo_core.engines.failures import RankDied
from sgpo_core.engines.layout import Base, Layout
from sgpo_core.engines.ray.network import address_towards, reaches_other_hosts
from sgpo_core.engines.ray.placement import Placement
from sgpo_core.errors import FirstFailure, InputError, SgpoError
from sgpo_core.rollout.sample_queue import SampleQueue
from sgpo_core.rollout.server_client import ServerClient
from sgpo_core.rollout.server_sampler import ServerSampler
from sgpo_core.training.groups import Group, Update
from sgpo_core.training.options import UpdateOptions

if TYPE_CHECKING:
    from sgpo_core.engines.ray.remote import RemoteEngines


class SplitEngines:
    """The queue may be used in one thread while `update`, `sync` or `save` runs in another."""

    def __init__(self, layout: Layout, base: Base, logs: Path, placement: Placement) -> None:
        self._layout, self._base, self._logs, self._placement = layout, base, logs, placement
        self._failure = FirstFailure()
        self.scratch: Callable[[], Path] = lambda: Path(mkdtemp(dir=logs))
        """Makes an empty folder that the sampler sees too."""
        self._adapted: tuple[str, float] | None = None
        """While only the adapter is sent: the folder of the weights under it, and its alpha."""
        self._adapter_files, self._meetings = ExitStack(), ExitStack()
        self._meeting: tuple[object, str] | None = None
        """For which receivers, and where."""
        self._tensors: list[Any] | None = None
        self._version, self._learning = 0, threading.Lock()
        """Of the learner's weights, which a replaced sampler may ask for at any time."""
        self._sampler: RemoteEngines | ServerSampler
        if server := layout.server:
            client = ServerClient(server.url, server.timeout_seconds, server.retries, layout.max_samples, self._failure)
            self._sampler = ServerSampler(client, base.folder, base.name, base.lora_rank)
        else:
            self._sampler = self._side(learner=None, part=range(layout.ranks - layout.samplers, layout.ranks))
        self.queue: SampleQueue = self._sampler.queue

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

    def start_training(self, options: UpdateOptions, state: tuple[Path | None, Path] | None, version: int) -> None:
        if isinstance(self._sampler, ServerSampler):
            self._sampler.require_training()
        with self._learning:
            self._learner.start_training(options, state, version)
            sends_adapter = self._layout.sends_adapter(self._base, options.lora_rank)
            self._adapted = (options.start or self._base.folder, options.lora_alpha) if sends_adapter else None
            self._version, self._tensors = version, None
        self.sync(version)

    def update(self, groups: Sequence[Group], step: int, progress: float = 0.0) -> Update:
        with self._learning:
            self._version = step
            return self._learner.update(groups, step, progress)

    def sync(self, version: int) -> None:
        self._version, sampler = version, self._sampler
        if not isinstance(sampler, ServerSampler):
            sampler.recovery.give_weights(lambda: self._send_to_ranks(sampler))
        elif self._adapted:
            # A server may read an adapter's files again for as long as it samples with it.
            with self._adapter_files.pop_all():
                folder = self._adapter_files.enter_context(self._shared_folder())
                self._learner.on_all("write_adapter", folder)
                self.use_weights(self._adapted[0], str(folder), version)
        else:
            self._send(self._server_receivers, None, lambda route: sampler.receive_weights(route, version))

    def reward_scores(self, folder: str, inputs: Sequence[dict[str, list[int]]]) -> tuple[list[float], int]:
        ranks = self._learner if isinstance(self._sampler, ServerSampler) else self._sampler
        return ranks.reward_scores(folder, inputs)

    def save(self, weights: Path | None, optimizer: Path | None, in_background: bool) -> Future[None]:
        return self._learner.save(weights, optimizer, in_background)

    def close(self) -> None:
        with self._adapter_files, self._meetings:
            self._sampler.close()
            if "_learner" in vars(self):
                self._learner.close()

    @cached_property
    def _learner(self) -> "RemoteEngines":
        """It starts only when training does, so profiling and evaluation need the sampler alone."""
        return self._side(sampler=None, part=range(self._layout.ranks - self._layout.samplers))

    def _side(self, **own: Any) -> "RemoteEngines":
        from sgpo_core.engines.ray.remote import RemoteEngines

        return RemoteEngines(replace(self._layout, **own), self._base, self._logs, self._placement, self._failure)

    def _send_to_ranks(self, sampler: "RemoteEngines") -> None:
        def receive(route: dict[str, Any]) -> list[dict[str, int]]:
            return sampler.on_all("receive_weights", route, self._version, self._adapted)

        with self._learning:
            # The learner would wait for minutes to meet a sampler that is dead already.
            sampler.ranks.results(sampler.ranks.send("ping"))
            self._send(0 if self._layout.transfer == "files" else self._layout.samplers, sampler.ranks.actors, receive)

    def _send(self, receivers: int, who: object, receive: Callable[[dict[str, Any]], list[dict[str, int]]]) -> None:
        """With no receivers of a broadcast, through files."""
        adapter = bool(self._adapted)
        if receivers:
            sent, received = self._broadcast(self._route(receivers, who), receive)
        else:
            with self._shared_folder() as folder:
                route = {"folder": str(folder)}
                sent, received = self._learner.on_all("send_weights", route, adapter)[0], receive(route)
        if any(digests != sent for digests in received):
            raise SgpoError("The weight sync failed: what reached the sampler differs from what the learner sent.")

    def _broadcast(self, route: dict[str, Any], receive: Callable[[dict[str, Any]], Any]) -> tuple[Any, Any]:
        sending = self._learner.ranks.send("call", "send_weights", route, bool(self._adapted))
        try:
            received = receive(route)
        except BaseException as error:
            if not isinstance(error, RankDied):
                # Or the learner would wait in the broadcast.
                self._failure.report(error)
            raise
        return self._learner.ranks.results(sending)[0], received

    def _route(self, receivers: int, who: object) -> dict[str, Any]:
        if self._meeting is None or self._meeting[0] is not who:
            self._meeting = who, str(self._meetings.enter_context(self._shared_folder()) / "meeting")
        self._tensors = self._tensors or self._learner.on_all("describe_weights", bool(self._adapted))[0]
        return {"meeting": self._meeting[1], "members": 1 + receivers, "tensors": self._tensors}

    @contextmanager
    def _shared_folder(self) -> Iterator[Path]:
        # A new folder each time, since a network file system may cache the files of an old one.
        folder = self.scratch().absolute()
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    @cached_property
    def _server_receivers(self) -> int:
        layout, server = self._layout, self._sampler
        assert isinstance(server, ServerSampler)
        receivers = 0 if layout.transfer == "files" else server.receivers(layout.device)
        nodes = 2 if layout.cluster else layout.nodes
        if receivers and server.shares_this_host() and (layout.device == "cuda" or nodes == 1):
            return receivers
        if receivers and layout.device == "cuda" and reaches_other_hosts(address_towards(server.host), nodes):
            return receivers
        if layout.transfer == "nccl":
            needs = "NCCL_SOCKET_IFNAME, and no tunnel, for a server on another host" if receivers else "a CUDA server"
            raise InputError(f'resources.transfer="nccl" needs {needs}.')
        return 0
