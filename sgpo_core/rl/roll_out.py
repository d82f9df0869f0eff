"""The one way from problems to scored trajectories, for profiling, training, evaluation and distillation."""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing
from typing import Any

from sgpo_core.rewards.grade import Grade
from sgpo_core.rl.environment import Environment
from sgpo_core.rl.trajectory import Problem, Trajectory
from sgpo_core.rollout.sampler import Decoding, Request, Rollouts, derive_seed

Sample = Callable[[Sequence[Request], Decoding], Rollouts]

# A trajectory under way, with its problem's place in the call.
_Placed = tuple[int, Trajectory]


def roll_out(
    problems: Sequence[Problem],
    seeds: Sequence[Sequence[int]],
    environment: Environment,
    sample: Sample,
    decoding: Decoding,
) -> Generator[_Placed, None, None]:
    """One trajectory for each seed of each problem. Yields each as it ends, with its problem's place.

    The environment works on a turn while the others still decode. The order does not depend on how long it takes.
    """
    requests = [Request(problem.prompt, own) for problem, own in zip(problems, seeds, strict=True)]
    episodes = [
        [(place, Trajectory(problem, index)) for index in range(len(seeds[place]))]
        for place, problem in enumerate(problems)
    ]
    while requests:
        going_on: list[_Placed] = []
        with closing(sample(requests, decoding)) as turns:
            for place, trajectory, reply in _replies(turns, episodes, environment):
                if isinstance(reply, Grade):
                    yield place, trajectory.with_grade(reply)
                else:
                    going_on.append((place, trajectory.with_observation(reply)))
        episodes = [[episode] for episode in going_on]
        requests = [
            Request([*each.problem.prompt, *each.tokens], [derive_seed(seeds[place][each.index], len(each.tokens))])
            for place, each in going_on
        ]


def _replies(
    turns: Rollouts, episodes: list[list[_Placed]], environment: Environment
) -> Iterator[tuple[int, Trajectory, Grade | Sequence[int]]]:
    waiting: deque[tuple[int, Trajectory, Future[Any]]] = deque()

    def oldest() -> tuple[int, Trajectory, Grade | Sequence[int]]:
        place, trajectory, reply = waiting.popleft()
        return place, trajectory, reply.result()

    for turn in turns:
        place, trajectory = episodes[turn.request][turn.index]
        written = turn.tokens[:-1] if turn.finished else turn.tokens
        text = environment.tokenizer.decode(written, clean_up_tokenization_spaces=False)
        trajectory = trajectory.with_turn(turn, text)
        waiting.append((place, trajectory, environment.step(trajectory)))
        while waiting and waiting[0][2].done():
            yield oldest()
    while waiting:
        yield oldest()
