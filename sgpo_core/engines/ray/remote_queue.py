"""One queue over the replicas of a side. They decode in short bursts, between which any other call gets its turn."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count

from sgpo_core.engines.ray.ranks import Call, Ranks
from sgpo_core.engines.ray.recovery import Recovery
from sgpo_core.rollout.sample_queue import SampleQueue, Usage
from sgpo_core.rollout.sampler import Decoding, Request, Rollout, longest_first

_BURST_SECONDS = 0.05
# A second burst waits in the actor, so that it never waits for this process.
_BURSTS_AHEAD = 2


@dataclass
class _Open:
    request: Request
    decoding: Decoding
    futures: list[Future[Rollout]]

    @property
    def load(self) -> float:
        return max(1.0, self.request.expected_tokens) * sum(not future.done() for future in self.futures)

    def rest(self) -> "_Open":
        left = {
            future: seed for future, seed in zip(self.futures, self.request.seeds, strict=True) if not future.done()
        }
        return _Open(replace(self.request, seeds=list(left.values())), self.decoding, list(left))


@dataclass
class _Replica:
    ranks: Sequence[int]
    """They all get the same calls, so they take the same passes."""
    open: dict[int, _Open] = field(default_factory=dict)
    unsent: list[int] = field(default_factory=list)
    aborted: list[int] = field(default_factory=list)
    passes: int = 0
    seconds: float = 0.0
    burst_passes: int = 1


class RemoteQueue(SampleQueue):
    def __init__(self, ranks: Ranks, recovery: Recovery, replicas: Sequence[Sequence[int]], slots: int) -> None:
        self._ranks, self._recovery, self._replicas = ranks, recovery, [_Replica(own) for own in replicas]
        self.slots, self.usage = slots * len(replicas), Usage()
        self._numbers, self._changed = count(), threading.Condition()
        self._held = False
        ranks.failure.add_done_callback(self._fail_all)
        for replica in self._replicas:
            threading.Thread(target=self._drive, args=(replica,), name="replica", daemon=True).start()

    def submit(self, requests: Sequence[Request], decoding: Decoding) -> list[list[Future[Rollout]]]:
        """Each request, whole so that its prompt is computed once, goes to the replica with the least to do."""
        numbered = {next(self._numbers): request for request in requests}
        futures = {number: [Future[Rollout]() for _ in request.seeds] for number, request in numbered.items()}
        with self._changed:
            self._ranks.failure.check()
            loads = [sum(each.load for each in replica.open.values()) for replica in self._replicas]
            for number, request in longest_first(numbered).items():
                replica = self._replicas[lightest := loads.index(min(loads))]
                if not replica.open:
                    # What it does now comes after all that is done, so the passes add up to the depth.
                    replica.passes, replica.seconds = self.usage.passes or 0, self.usage.seconds
                replica.open[number] = _Open(request, decoding, futures[number])
                replica.unsent.append(number)
                loads[lightest] += replica.open[number].load
                for future in futures[number]:
                    future.add_done_callback(partial(self._abort_if_cancelled, replica, number))
            self.decode()
        return list(futures.values())

    def hold(self) -> None:
        """Until someone next waits for samples, since passes are fuller once the ready batches are trained on."""
        self._held = True

    def decode(self) -> bool:
        with self._changed:
            self._held = False
            self._changed.notify_all()
        return False

    def _has_work(self, replica: _Replica) -> bool:
        return bool(replica.aborted or (replica.open and not self._held))

    def _drive(self, replica: _Replica) -> None:
        try:
            self._recovery.surviving(partial(self._stream, replica))
        except BaseException as error:
            self._ranks.failure.report(error)

    def _stream(self, replica: _Replica) -> None:
        bursts: deque[Call] = deque()
        actors: object = None
        while True:
            with self._changed:
                self._changed.wait_for(lambda: bursts or self._has_work(replica) or self._ranks.failure.done())
            self._ranks.failure.check()
            with self._recovery.lock, self._changed:
                if actors is not self._ranks.actors:
                    actors = self._ranks.actors
                    bursts.clear()
                    replica.open = {number: each.rest() for number, each in replica.open.items()}
                    replica.unsent = list(replica.open)
                while self._has_work(replica) and len(bursts) < _BURSTS_AHEAD:
                    bursts.append(self._send_burst(replica))
            if bursts:
                self._deliver(replica, *self._ranks.results(bursts.popleft())[0])

    def _send_burst(self, replica: _Replica) -> Call:
        added: dict[Decoding, dict[int, Request]] = {}
        for number in filter(replica.open.__contains__, replica.unsent):
            added.setdefault(replica.open[number].decoding, {})[number] = replica.open[number].request
        aborted, replica.unsent, replica.aborted = replica.aborted, [], []
        return self._ranks.send("call", "decode", added, aborted, replica.burst_passes, to=replica.ranks)

    def _deliver(self, replica: _Replica, rollouts: list[Rollout], passes: int, seconds: float) -> None:
        with self._changed:
            if passes:
                replica.burst_passes = max(1, int(_BURST_SECONDS * passes / seconds))
                replica.passes, replica.seconds = replica.passes + passes, replica.seconds + seconds
                self.usage = Usage(
                    max(self.usage.passes or 0, replica.passes), max(self.usage.seconds, replica.seconds)
                )
            for rollout in rollouts:
                if own := replica.open.get(rollout.request):
                    _settle(partial(own.futures[rollout.index].set_result, rollout))
                    if not own.load:
                        del replica.open[rollout.request]

    def _abort_if_cancelled(self, replica: _Replica, number: int, future: Future[Rollout]) -> None:
        if future.cancelled():
            with self._changed:
                if replica.open.pop(number, None):
                    replica.aborted.append(number)
                    self._changed.notify_all()

    def _fail_all(self, failure: Future[None]) -> None:
        with self._changed:
            for own in (each for replica in self._replicas for each in replica.open.values()):
                for future in own.futures:
                    _settle(partial(future.set_exception, failure.exception()))
            self._changed.notify_all()


def _settle(resolve: Callable[[], None]) -> None:
    """The future may have been cancelled meanwhile."""
    with suppress(InvalidStateError):
        resolve()
