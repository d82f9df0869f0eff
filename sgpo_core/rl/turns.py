"""The turns that episodes ask for, on their way to the sampler and back."""

from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from sgpo_core.rollout.sample_queue import SampleQueue
from sgpo_core.rollout.sampler import Decoding, Request, Rollout

Post = Callable[[Callable[[], None] | None], None]
"""Has `roll_out`'s own thread make a call, or with None only look up."""


class _Asked(NamedTuple):
    job: int
    request: Request
    decoding: Decoding
    turns: list[Future[Rollout]]


class Turns:
    def __init__(self, queue: SampleQueue, post: Post) -> None:
        self._queue, self._post = queue, post
        self._asked: deque[_Asked] = deque()
        self._sampling: set[Future[Rollout]] = set()

    def __len__(self) -> int:
        """Those that the sampler has."""
        return len(self._sampling)

    def ask(self, job: int, earlier: str, request: Request, decoding: Decoding) -> list[Future[Rollout]]:
        """From any thread."""
        turns = [Future[Rollout]() for _ in request.seeds]
        self._asked.append(_Asked(job, replace(request, earlier=earlier), decoding, turns))
        self._post(None)
        return turns

    def send(self) -> list[int]:
        """Returns each turn's job. They go in an order that no thread's timing decides."""
        asked = [self._asked.popleft() for _ in range(len(self._asked))]
        asked.sort(key=lambda own: (own.job, list(own.request.seeds)))
        for decoding in dict.fromkeys(own.decoding for own in asked):
            self._submit([own for own in asked if own.decoding == decoding], decoding)
        return [own.job for own in asked for _ in own.turns]

    def cancel(self) -> None:
        for sample in self._sampling:
            sample.cancel()

    def _submit(self, asked: list[_Asked], decoding: Decoding) -> None:
        """Equal prompts become one request."""
        alike: dict[tuple[object, ...], list[_Asked]] = defaultdict(list)
        for own in asked:
            alike[own.job, own.request.max_tokens, *own.request.prompt].append(own)
        requests = [
            replace(own[0].request, seeds=[seed for one in own for seed in one.request.seeds]) for own in alike.values()
        ]
        for same, samples in zip(alike.values(), self._queue.submit(requests, decoding), strict=True):
            self._sampling.update(samples)
            for turn, sample in zip((turn for one in same for turn in one.turns), samples, strict=True):
                sample.add_done_callback(partial(self._ended, turn))

    def _ended(self, turn: Future[Rollout], sample: Future[Rollout]) -> None:
        self._post(partial(self._deliver, turn, sample))

    def _deliver(self, turn: Future[Rollout], sample: Future[Rollout]) -> None:
        """A sampler's failure is raised here, where no environment can take it for its own."""
        self._sampling.remove(sample)
        rollout = sample.result()
        if turn.set_running_or_notify_cancel():
            turn.set_result(rollout)
