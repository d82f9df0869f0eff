"""The engines of several ranks, behind the methods of one."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from sgpo_core.rollout.sampler import Decoding, Request, Rollouts
from sgpo_core.training.groups import Group, Update
from sgpo_core.training.options import UpdateOptions
from sgpo_core.workers.layout import Base, Layout
from sgpo_core.workers.ranks import Ranks


class RemoteEngines:
    def __init__(self, layout: Layout, base: Base, logs: Path) -> None:
        self._layout = layout
        self._ranks = Ranks(layout, logs)
        self._waiter = ThreadPoolExecutor(1, "saving")
        try:
            self._on_all("start", layout, base, self._ranks.rendezvous)
        except BaseException:
            self.close()
            raise

    def use_weights(self, folder: str) -> None:
        self._on_all("use_weights", folder)

    def sample(self, requests: Sequence[Request], decoding: Decoding) -> Rollouts:
        width = self._layout.tensor_parallel
        shares = _deal(requests, self._layout.replicas)
        arguments = [([requests[place] for place in share], decoding) for share in shares for _ in range(width)]
        replies = self._ranks.call("sample", arguments)
        try:
            for rank, kind, rollout in replies:
                if kind == "item" and rank % width == 0:
                    yield replace(rollout, request=shares[rank // width][rollout.request])
        except BaseException:
            replies.close()
            self._ranks.cancel()
            raise

    def start_training(self, options: UpdateOptions, state: tuple[Path, Path] | None, version: int) -> None:
        self._on_all("start_training", options, state, version)

    def update(self, groups: Sequence[Group], step: int) -> Update:
        update: Update = self._on_all("update", groups, step)[0]
        return update

    def sync(self, version: int) -> None:
        self._on_all("sync", version)

    def save(self, weights: Path, optimizer: Path, in_background: bool) -> Future[None]:
        replies = self._ranks.call("save", [(weights, optimizer, in_background)] * self._layout.ranks)

        def wait() -> None:
            for _ in replies:
                pass

        return self._waiter.submit(wait)

    def close(self) -> None:
        self._ranks.close()
        self._waiter.shutdown()

    def _on_all(self, method: str, *arguments: Any) -> list[Any]:
        return [value for _, _, value in self._ranks.call(method, [arguments] * self._layout.ranks)]


def _deal(requests: Sequence[Request], replicas: int) -> list[list[int]]:
    """Gives each request, whole so that its prompt is computed once, to the replica with the fewest samples."""
    shares: list[list[int]] = [[] for _ in range(replicas)]
    loads = [0] * replicas
    for place, request in enumerate(requests):
        lightest = loads.index(min(loads))
        shares[lightest].append(place)
        loads[lightest] += len(request.seeds)
    return shares
