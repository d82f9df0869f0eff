"""The engines of several ranks, behind the methods of one."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from math import gcd
from pathlib import Path
from typing import Any

from sgpo_core.cluster.alarm import Alarm
from sgpo_core.cluster.layout import Base, Layout
from sgpo_core.cluster.ranks import Ranks
from sgpo_core.rollout.sampler import Decoding, Request, Rollouts
from sgpo_core.training.groups import Group, Update
from sgpo_core.training.options import UpdateOptions


class RemoteEngines:
    def __init__(self, layout: Layout, base: Base, logs: Path, alarm: Alarm | None = None) -> None:
        # The layout was chosen without the model.
        self._layout = layout = replace(layout, tensor_parallel=gcd(layout.tensor_parallel, base.kv_heads))
        self._ranks = Ranks(layout, logs, alarm or Alarm())
        self._waiter = ThreadPoolExecutor(1, "saving")
        try:
            self._on_all("start", layout, base, self._ranks.rendezvous)
        except BaseException:
            self.close()
            raise

    def use_weights(self, folder: str, adapter: str | None = None, version: int = 0) -> None:
        self._on_all("use_weights", folder, adapter, version)

    def rehearse_sync(self) -> None:
        self._on_all("rehearse_sync")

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

    def start_training(self, options: UpdateOptions, state: tuple[Path | None, Path] | None, version: int) -> None:
        self._on_all("start_training", options, state, version)

    def update(self, groups: Sequence[Group], step: int) -> Update:
        update: Update = self._on_all("update", groups, step)[0]
        return update

    def sync(self, version: int) -> None:
        self._on_all("sync", version)

    def send_adapter(self, folder: Path) -> None:
        self._on_all("send_adapter", folder)

    def weight_shapes(self) -> list[tuple[str, list[int]]]:
        return list(self._on_all("weight_shapes")[0])

    def send_weights(self, route: dict[str, Any]) -> dict[str, int]:
        return dict(max(self._on_all("send_weights", route), key=len))

    def receive_weights(self, route: dict[str, Any], version: int) -> list[dict[str, int]]:
        return self._on_all("receive_weights", route, version)

    def receivers(self) -> int | None:
        """How many would join vLLM's NCCL group, or None where it cannot be used."""
        return len(self._layout.placements) if self._layout.device == "cuda" else None

    def judge(self, folder: str, inputs: Sequence[dict[str, list[int]]]) -> tuple[list[float], int]:
        ranks, scores, flops = len(self._layout.placements), [0.0] * len(inputs), 0
        for rank, _, (own, spent) in self._ranks.call("judge", [(folder, inputs[r::ranks]) for r in range(ranks)]):
            scores[rank::ranks], flops = own, flops + spent
        return scores, flops

    def save(self, weights: Path | None, optimizer: Path, in_background: bool) -> Future[None]:
        replies = self._ranks.call("save", [(weights, optimizer, in_background)] * len(self._layout.placements))

        def wait() -> None:
            for _ in replies:
                pass

        return self._waiter.submit(wait)

    def close(self) -> None:
        self._ranks.close()
        self._waiter.shutdown()

    def _on_all(self, method: str, *arguments: Any) -> list[Any]:
        return [value for _, _, value in self._ranks.call(method, [arguments] * len(self._layout.placements))]


def _deal(requests: Sequence[Request], replicas: int) -> list[list[int]]:
    """Gives each request, whole so that its prompt is computed once, to the replica with the fewest samples."""
    shares: list[list[int]] = [[] for _ in range(replicas)]
    loads = [0] * replicas
    for place, request in enumerate(requests):
        lightest = loads.index(min(loads))
        shares[lightest].append(place)
        loads[lightest] += len(request.seeds)
    return shares
