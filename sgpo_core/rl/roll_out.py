"""The one way from problems to scored trajectories, for profiling, training, evaluation and distillation."""

from collections import Counter
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import count
from queue import SimpleQueue

from sgpo_core.rl.environment import Environment, Job
from sgpo_core.rl.trajectory import Trajectory
from sgpo_core.rl.turns import Turns
from sgpo_core.rollout.sample_queue import SampleQueue
from sgpo_core.rollout.sampler import Decoding

# This many samples, in shares of its slots, wait in the sampler, so that a slot is taken as soon as it is free.
_RESERVE = 0.25
# Nothing more starts while the environment is this far behind, since its answers wait in memory.
_MOST_UNANSWERED = 8192


Feed = Callable[[int], Sequence[Job]]
"""Is told how many more samples would keep the sampler full, and returns the jobs to start now."""

Events = SimpleQueue[Future[Trajectory] | Callable[[], None] | None]
"""Episodes and turns as they end. Another thread may put None, to have the feed asked again."""


def roll_out(
    feed: Feed, environment: Environment, queue: SampleQueue, decoding: Decoding, events: Events | None = None
) -> Generator[tuple[Job, Trajectory], None, None]:
    """Yields each trajectory as it ends, until nothing is under way and the feed gives no more.

    The environment works on a turn while the others still decode.
    """
    inbox, numbers = events or SimpleQueue(), count()
    turns, playing = Turns(queue, inbox.put), dict[Future[Trajectory], tuple[int, Job]]()
    # For each job's number, the episodes that have yet to ask for their first turn.
    opening = Counter[int]()

    def start(job: Job) -> None:
        opening[number := next(numbers)] = len(job.seeds)
        for episode in environment.play(job, partial(turns.ask, number, job.earlier), decoding):
            playing[episode] = number, job
            episode.add_done_callback(inbox.put)

    def send_turns() -> None:
        nonlocal opening
        environment.settle()
        opening -= Counter(turns.send())

    try:
        while True:
            if inbox.empty():
                send_turns()
                room = int(queue.slots * (1 + _RESERVE)) - len(turns) - opening.total()
                for job in (jobs := feed(room if len(playing) - len(turns) < _MOST_UNANSWERED else 0)):
                    start(job)
                if jobs:
                    send_turns()
                if not playing:
                    return
                while inbox.empty() and queue.decode():
                    pass
            if isinstance(event := inbox.get(), Future):
                number, job = playing.pop(event)
                del opening[number]
                yield job, event.result()
            elif event:
                event()
    finally:
        turns.cancel()
        for episode in playing:
            episode.cancel()


def as_room_allows(jobs: Iterable[Job]) -> Feed:
    """It reads the jobs only as they start."""
    rest = iter(jobs)

    def feed(room: int) -> list[Job]:
        started = []
        while room > 0 and (job := next(rest, None)):
            started.append(job)
            room -= len(job.seeds)
        return started

    return feed
