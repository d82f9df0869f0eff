"""Engines that sample on a vLLM server, so that their ranks only learn."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import cached_property

from sgpo_core.engines.protocol import SavedState
from sgpo_core.engines.ray.network import address_towards, reaches_other_hosts
from sgpo_core.engines.ray.split import SplitEngines
from sgpo_core.errors import InputError
from sgpo_core.rollout.server_client import RETRIES, ServerClient
from sgpo_core.rollout.server_sampler import ServerSampler
from sgpo_core.training.options import UpdateOptions


class ServerEngines(SplitEngines):
    def use_weights(self, folder: str, adapter: str | None = None, version: int = 0) -> None:
        self._server.use_weights(folder, adapter, version)

    def start_training(self, options: UpdateOptions, state: SavedState | None, version: int) -> None:
        self._server.require_training()
        super().start_training(options, state, version)

    def sync(self, version: int) -> None:
        if self._adapted:
            # A server may read an adapter's files again for as long as it samples with it.
            with self._adapter_files.pop_all():
                folder = self._adapter_files.enter_context(self._shared_folder())
                self._learner.on_all("write_adapter", folder)
                self.use_weights(self._adapted[0], str(folder), version)
        else:
            self._send(self._receivers, None, lambda route: self._server.receive_weights(route, version))

    def reward_scores(self, folder: str, inputs: Sequence[dict[str, list[int]]]) -> tuple[list[float], int]:
        return self._learner.reward_scores(folder, inputs)

    def _start_sampler(self) -> None:
        server, base = self._layout.server, self._base
        assert server is not None
        client = ServerClient(server.url, server.timeout_seconds, RETRIES, self._layout.max_samples, self._failure)
        self._adapter_files = self._held.enter_context(ExitStack())
        self._server = self._held.enter_context(closing(ServerSampler(client, base.folder, base.name, base.lora_rank)))
        self.queue = self._server.queue

    def _rehearse_sampler(self) -> None:
        self._server.rehearse_sync()
        if self._base.lora_rank:
            from sgpo_core.modeling.model import ModelSpec
            from sgpo_core.training.lora import write_trial_adapter

            spec = ModelSpec(self._base.folder, trust_remote_code=self._base.trust_remote_code)
            with self._shared_folder() as folder:
                write_trial_adapter(folder, spec, self._base.lora_rank)
                self.use_weights(spec.folder, str(folder))
            self.use_weights(spec.folder)

    @cached_property
    def _receivers(self) -> int:
        layout, server = self._layout, self._server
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
