"""Engines whose last ranks only sample."""

from collections.abc import Sequence
from typing import Any

from sgpo_core.engines.ray.split import SplitEngines


class SamplerRanksEngines(SplitEngines):
    def use_weights(self, folder: str, adapter: str | None = None, version: int = 0) -> None:
        self._sampler.use_weights(folder, adapter, version)

    def fault_of_drafts(self) -> str | None:
        return self._sampler.fault_of_drafts()

    def sync(self, version: int) -> None:
        self._version = version
        self._sampler.recovery.give_weights(self._send_weights)

    def reward_scores(self, folder: str, inputs: Sequence[dict[str, list[int]]]) -> tuple[list[float], int]:
        return self._sampler.reward_scores(folder, inputs)

    def _start_sampler(self) -> None:
        layout = self._layout
        self._sampler = self._side(range(layout.ranks - layout.samplers, layout.ranks), learner=None)
        self.queue = self._sampler.queue

    def _rehearse_sampler(self) -> None:
        self._sampler.rehearse_sync()

    def _send_weights(self) -> None:
        def receive(route: dict[str, Any]) -> list[dict[str, int]]:
            return self._sampler.on_all("receive_weights", route, self._version, self._adapted)

        ranks = self._sampler.ranks
        with self._learning:
            # The learner would wait for minutes to meet a sampler that is dead already.
            ranks.results(ranks.send("ping"))
            self._send(0 if self._layout.transfer == "files" else self._layout.samplers, ranks.actors, receive)
