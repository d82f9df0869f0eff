"""The turns that episodes ask for, on their way to the sampler and back."""

from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial

from sgpo_core.rollout.sample_queue import SampleQueue
from sgpo_core.rollout.sampler import Decoding, Request, Rollout

Post = Callable[[Callable[[], None] | None], None]
"""Has `roll_out`'s own thread make a call, or with None only look up."""


class Turns:
    def __init__(self, queue: SampleQueue, decoding: Decoding, post: Post) -> None:
        self._queue, self._decoding, self._post = queue, decoding, post
        self._asked: deque[tuple[int, Request, list[Future[Rollout]]]] = deque()
        self._sampling: set[Future[Rollout]] = set()

    def __len__(self) -> int:
        """Those that the sampler has."""
        return len(self._sampling)

    def ask(self, job: int, earlier: str, request: Request) -> list[Future[Rollout]]:
        """From any thread."""
        turns = [Future[Rollout]() for _ in request.seeds]
        self._asked.append((job, replace(request, earlier=earlier), turns))
        self._post(None)
        return turns

    def send(self) -> list[int]:
        """Returns each turn's job. Equal prompts become one request, in an order that no thread's timing decides."""
        asked = [self._asked.popleft() for _ in range(len(self._asked))]
        alike: dict[tuple[object, ...], list[tuple[Request, list[Future[Rollout]]]]] = defaultdict(list)
        for job, request, turns in sorted(asked, key=lambda own: (own[0], list(own[1].seeds))):
            alike[job, request.max_tokens, *request.prompt].append((request, turns))
        requests = [replace(own[0][0], seeds=[seed for one, _ in own for seed in one.seeds]) for own in alike.values()]
        groups = self._queue.submit(requests, self._decoding) if requests else []
        for own, samples in zip(alike.values(), groups, strict=True):
            self._sampling.update(samples)
            for turn, sample in zip((turn for _, turns in own for turn in turns), samples, strict=True):
                sample.add_done_callback(partial(self._ended, turn))
        return [job for job, request, _ in asked for _ in request.seeds]

    def cancel(self) -> None:
        for sample in self._sampling:
            sample.cancel()

    def _ended(self, turn: Future[Rollout], sample: Future[Rollout]) -> None:
        self._post(partial(self._deliver, turn, sample))

    def _deliver(self, turn: Future[Rollout], sample: Future[Rollout]) -> None:
        """A sampler's failure is raised here, where no environment can take it for its own."""
        self._sampling.remove(sample)
        rollout = sample.result()
        if turn.set_running_or_notify_cancel():
            turn.set_result(rollout)
