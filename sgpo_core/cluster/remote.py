"""The engines of several ranks, behind the methods of one."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from math import gcd
from pathlib import Path
from typing import Any

from sgpo_core.cluster.layout import Base, Layout
from sgpo_core.cluster.ranks import Ranks
from sgpo_core.errors import FirstFailure
from sgpo_core.rollout.sampler import Decoding, Request, Rollouts


def _forwarded(method: str) -> Callable[..., Any]:
    """That method of `Engines`, on every rank. It returns the first rank's result."""
    return lambda self, *arguments: self._on_all(method, *arguments)[0]


class RemoteEngines:
    use_weights = _forwarded("use_weights")
    rehearse_sync = _forwarded("rehearse_sync")
    start_training = _forwarded("start_training")
    update = _forwarded("update")
    sync = _forwarded("sync")
    send_adapter = _forwarded("send_adapter")
    weight_shapes = _forwarded("weight_shapes")
    send_weights = _forwarded("send_weights")

    def __init__(self, layout: Layout, base: Base, logs: Path, failure: FirstFailure | None = None) -> None:
        # The layout was chosen without the model.
        layout = replace(layout, tensor_parallel=gcd(layout.tensor_parallel, base.kv_heads))
        self._layout, self._size = layout, len(layout.members)
        self._ranks = Ranks(layout, logs, failure or FirstFailure())
        self._waiter = ThreadPoolExecutor(1, "saving")
        try:
            self._on_all("start", layout, base, self._ranks.rendezvous)
        except BaseException:
            self.close()
            raise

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

    def receive_weights(self, route: dict[str, Any], version: int) -> list[dict[str, int]]:
        return self._on_all("receive_weights", route, version)

    def reward_scores(self, folder: str, inputs: Sequence[dict[str, list[int]]]) -> tuple[list[float], int]:
        ranks, scores, flops = self._size, [0.0] * len(inputs), 0
        for rank, _, (own, spent) in self._ranks.call(
            "reward_scores", [(folder, inputs[r::ranks]) for r in range(ranks)]
        ):
            scores[rank::ranks], flops = own, flops + spent
        return scores, flops

    def save(self, weights: Path | None, optimizer: Path, in_background: bool) -> Future[Any]:
        return self._waiter.submit(list, self._ranks.call("save", [(weights, optimizer, in_background)] * self._size))

    def close(self) -> None:
        self._ranks.close()
        self._waiter.shutdown()

    def _on_all(self, method: str, *arguments: Any) -> list[Any]:
        return [value for _, _, value in sorted(self._ranks.call(method, [arguments] * self._size))]


def _deal(requests: Sequence[Request], replicas: int) -> list[list[int]]:
    """Gives each request, whole so that its prompt is computed once, to the replica with the fewest samples."""
    shares: list[list[int]] = [[] for _ in range(replicas)]
    loads = [0] * replicas
    for place, request in enumerate(requests):
        lightest = loads.index(min(loads))
        shares[lightest].append(place)
        loads[lightest] += len(request.seeds)
    return shares
