"""The engines of several ranks, behind the methods of one."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from functools import partial
from math import gcd
from pathlib import Path
from typing import Any, cast

from sgpo_core.engines.layout import Base, Layout
from sgpo_core.engines.protocol import Engines, SavedState
from sgpo_core.engines.ray.placement import Placement
from sgpo_core.engines.ray.ranks import Call, Ranks
from sgpo_core.engines.ray.recovery import Recovery
from sgpo_core.engines.ray.remote_queue import RemoteQueue
from sgpo_core.errors import FirstFailure
from sgpo_core.training.groups import Group, Update
from sgpo_core.training.options import UpdateOptions

_SAVE_POLL_SECONDS = 0.1


class RemoteEngines(Engines):
    """Until they hold a learner, ranks that die are replaced."""

    queue: RemoteQueue

    def __init__(
        self, layout: Layout, base: Base, logs: Path, placement: Placement, failure: FirstFailure | None = None
    ) -> None:
        # The layout was chosen without the model.
        layout = replace(layout, tensor_parallel=gcd(layout.tensor_parallel, base.kv_heads))
        self._members, self.ranks = layout.members, Ranks(layout, base, logs, placement, failure or FirstFailure())
        self._samples = bool(layout.sampler)
        self.recovery = Recovery(self.ranks, placement.say)
        self._waiter = ThreadPoolExecutor(1, "saving")
        try:
            self.ranks.start()
            if layout.sampler:
                width = layout.tensor_parallel
                replicas = [self._members[first : first + width] for first in range(0, len(self._members), width)]
                self.queue = RemoteQueue(self.ranks, self.recovery, replicas, self.on_all("slots")[0])
                self.ranks.replaceable = True
        except BaseException:
            self.close()
            raise

    def use_weights(self, folder: str, adapter: str | None = None, version: int = 0) -> None:
        self._give_weights(partial(self.on_all, "use_weights", folder, adapter, version))

    def rehearse_sync(self) -> None:
        self._give_weights(partial(self.on_all, "rehearse_sync"))

    def fault_of_drafts(self) -> str | None:
        return next(filter(None, self.on_all("fault_of_drafts")), None)

    def start_training(self, options: UpdateOptions, state: SavedState | None, version: int) -> None:
        self.recovery.call(partial(self.ranks.send, "ping"))
        self.ranks.replaceable = False
        self.on_all("start_training", options, state, version)

    def update(self, groups: Sequence[Group], step: int, progress: float = 0.0) -> Update:
        if self._samples:
            self.queue.hold()
        return cast(Update, self.on_all("update", groups, step, progress)[0])

    def sync(self, version: int) -> None:
        self.on_all("sync", version)

    def reward_scores(self, folder: str, inputs: Sequence[dict[str, list[int]]]) -> tuple[list[float], int]:
        count, scores = len(self._members), [0.0] * len(inputs)
        shares = {rank: ("reward_scores", folder, inputs[place::count]) for place, rank in enumerate(self._members)}
        results = self.recovery.call(partial(self.ranks.send_each, "call", shares))
        for place, (own, _) in enumerate(results):
            scores[place::count] = own
        return scores, sum(flops for _, flops in results)

    def save(self, weights: Path | None, optimizer: Path | None, in_background: bool) -> Future[None]:
        return self._waiter.submit(self._await_files, self.ranks.send("save", weights, optimizer, in_background))

    def peak_memory(self) -> int:
        peaks: list[int] = self.recovery.call(partial(self.ranks.send, "call", "peak_memory"))
        return max(peaks)

    def on_all(self, method: str, *arguments: Any) -> list[Any]:
        """That method of `LocalEngines`, with each rank's result."""
        return self.ranks.results(self.ranks.send("call", method, *arguments))

    def close(self) -> None:
        self.ranks.close()
        self._waiter.shutdown()

    def _give_weights(self, give: Callable[[], object]) -> None:
        self.ranks.replaceable = True
        self.recovery.give_weights(give)

    def _await_files(self, saving: Call) -> None:
        self.ranks.results(saving)
        while not all(self.ranks.results(self.ranks.send("saved"))):
            wait([self.ranks.failure], _SAVE_POLL_SECONDS)
