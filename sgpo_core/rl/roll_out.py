"""The one way from problems to scored trajectories, for profiling, training, evaluation and distillation."""

from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Any

from sgpo_core.rewards.grade import Grade
from sgpo_core.rl.environment import Environment
from sgpo_core.rl.trajectory import Problem, Trajectory
from sgpo_core.rollout.sample_queue import SampleQueue
from sgpo_core.rollout.sampler import Decoding, Request, Rollout, derive_seed

# This many samples, in shares of its slots, wait in the sampler, so that a slot is taken as soon as it is free.
_RESERVE = 0.25
# Nothing more starts while the environment is this far behind, since its answers wait in memory.
_MOST_UNANSWERED = 8192


@dataclass(frozen=True, eq=False)
class Job:
    """One episode on the problem for each seed."""

    problem: Problem
    seeds: Sequence[int]


Feed = Callable[[int], Sequence[Job]]
"""Is told how many more samples would keep the sampler full, and returns the jobs to start now."""

Events = SimpleQueue[tuple[Job, Trajectory, Future[Any]] | None]
"""Turns and replies as they end. Another thread may put None, to have the feed asked again."""


def roll_out(
    feed: Feed, environment: Environment, queue: SampleQueue, decoding: Decoding, events: Events | None = None
) -> Generator[tuple[Job, Trajectory], None, None]:
    """Yields each trajectory as it ends, until nothing is under way and the feed gives no more.

    The environment works on a turn while the others still decode.
    """
    inbox, sampling, unanswered = events or SimpleQueue(), set[Future[Rollout]](), 0

    def expect(job: Job, trajectory: Trajectory, future: Future[Any]) -> None:
        future.add_done_callback(partial(_post, inbox, job, trajectory))

    def start(jobs: Sequence[Job]) -> None:
        requests = [Request(job.problem.prompt, job.seeds, job.problem.expected_tokens) for job in jobs]
        for job, turns in zip(jobs, queue.submit(requests, decoding), strict=True):
            sampling.update(turns)
            for index, turn in enumerate(turns):
                expect(job, Trajectory(job.problem, index), turn)

    try:
        while True:
            if inbox.empty():
                room = int(queue.slots * (1 + _RESERVE)) - len(sampling) if unanswered < _MOST_UNANSWERED else 0
                if jobs := feed(room):
                    start(jobs)
                if not (sampling or unanswered):
                    return
                while inbox.empty() and queue.decode():
                    pass
            if (event := inbox.get()) is None:
                continue
            job, trajectory, future = event
            if isinstance(result := future.result(), Rollout):
                sampling.remove(future)
                trajectory = trajectory.with_turn(result, _text(result, environment, decoding))
                unanswered += 1
                expect(job, trajectory, environment.step(trajectory))
                continue
            unanswered -= 1
            if isinstance(result, Grade):
                yield job, trajectory.with_grade(result)
            else:
                trajectory = trajectory.with_observation(result)
                [[turn]] = queue.submit([_next_turn(job, trajectory)], decoding)
                sampling.add(turn)
                expect(job, trajectory, turn)
    finally:
        for turn in sampling:
            turn.cancel()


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


def _post(inbox: Events, job: Job, trajectory: Trajectory, future: Future[Any]) -> None:
    inbox.put((job, trajectory, future))


def _text(turn: Rollout, environment: Environment, decoding: Decoding) -> str:
    stops = decoding.stop_strings if turn.finished and turn.tokens[-1] not in decoding.stop_ids else None
    written = turn.tokens[:-1] if turn.finished and not stops else turn.tokens
    text = str(environment.tokenizer.decode(written, clean_up_tokenization_spaces=False))
    return stops.cut(text) if stops else text


def _next_turn(job: Job, trajectory: Trajectory) -> Request:
    seed = derive_seed(job.seeds[trajectory.index], len(trajectory.tokens))
    return Request([*job.problem.prompt, *trajectory.tokens], [seed])
