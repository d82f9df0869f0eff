"""What `roll_out` samples on: a queue that takes requests at any time, and gives each rollout as it ends."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from itertools import count
from time import perf_counter
from typing import NamedTuple

from sgpo_core.rollout.sampler import Decoding, Request, Rollout, Sampler


class Usage(NamedTuple):
    """So far. With several replicas it follows the longest chain of work through them."""

    passes: int | None = 0
    """None where the sampler does not tell."""
    seconds: float = 0.0


class SampleQueue(ABC):
    slots: int
    """The samples that can be decoded at once."""
    usage: Usage

    @abstractmethod
    def submit(self, requests: Sequence[Request], decoding: Decoding) -> list[list[Future[Rollout]]]:
        """A future for each seed of each request. Cancelling one may give up its whole request."""

    def decode(self) -> bool:
        """Takes one pass, if the sampler works in the caller's thread and has something to do."""
        return False

    def confirm(self) -> None:  # noqa: B027
        """Raises if somebody else may have changed the weights. Callers keep no rollout before this."""


class LocalQueue(SampleQueue):
    """For a sampler in this process."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler, self._numbers = sampler, count()
        self.slots, self.usage = sampler.slots, Usage()
        self._open: dict[tuple[int, int], Future[Rollout]] = {}

    def submit(self, requests: Sequence[Request], decoding: Decoding) -> list[list[Future[Rollout]]]:
        numbered = {next(self._numbers): request for request in requests}
        self._sampler.add(numbered, decoding)
        return [[self._future(n, index) for index in range(len(own.seeds))] for n, own in numbered.items()]

    def decode(self) -> bool:
        if not self._sampler.busy:
            return False
        started, before = perf_counter(), self._sampler.passes
        rollouts = self._sampler.step()
        passes = (self.usage.passes or 0) + self._sampler.passes - before
        self.usage = Usage(passes, self.usage.seconds + perf_counter() - started)
        for rollout in rollouts:
            self._open.pop((rollout.request, rollout.index)).set_result(rollout)
        return True

    def _future(self, number: int, index: int) -> Future[Rollout]:
        future = self._open[number, index] = Future()
        future.add_done_callback(partial(self._abort_if_cancelled, number, index))
        return future

    def _abort_if_cancelled(self, number: int, index: int, future: Future[Rollout]) -> None:
        if future.cancelled():
            self._open.pop((number, index), None)
            self._sampler.abort([number])


def sample_all(queue: SampleQueue, requests: Sequence[Request], decoding: Decoding) -> list[list[Rollout]]:
    """Each request's rollouts, ungraded, for measuring and checking a sampler."""
    groups = queue.submit(requests, decoding)
    while queue.decode():
        pass
    rollouts = [[future.result() for future in group] for group in groups]
    queue.confirm()
    return rollouts
