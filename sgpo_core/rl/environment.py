"""An environment plays a problem's episodes: it asks for the policy's turns, and grades what comes of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from sgpo_core.rewards.grade import Attempt, Grade
from sgpo_core.rl.trajectory import Problem, Trajectory
from sgpo_core.rollout.sampler import Decoding, Request, Rollout

Sample = Callable[[Request, Decoding], Sequence[Future[Rollout]]]
"""Asks for a turn for each seed. It returns at once, and may be called from any thread."""
Grading = Callable[[Attempt], Future[Grade]]


@dataclass(frozen=True, eq=False)
class Job:
    """One episode on the problem for each seed."""

    problem: Problem
    seeds: Sequence[int]
    earlier: str = ""
    """Answers to the problem, for the sampler to draft every turn from."""


class Environment(ABC):
    @abstractmethod
    def play(self, job: Job, sample: Sample, decoding: Decoding) -> Sequence[Future[Trajectory]]:
        """Returns at once, with a graded trajectory to come for each seed."""

    def settle(self) -> None:  # noqa: B027
        """Waits for the episodes that are about to ask for a turn, so that those turns start together."""


@dataclass(frozen=True)
class OneAnswer(Environment):
    """One question, one answer, and the verifier's grade."""

    tokenizer: Any
    grade: Grading

    def play(self, job: Job, sample: Sample, decoding: Decoding) -> list[Future[Trajectory]]:
        def answered(index: int, turn: Rollout) -> Future[Trajectory]:
            trajectory = Trajectory(job.problem, index).with_turn(turn, text_of(turn, self.tokenizer, decoding))
            return _graded(trajectory, self.grade)

        turns = sample(Request(job.problem.prompt, job.seeds, job.problem.expected_tokens), decoding)
        return [_then(turn, partial(answered, index)) for index, turn in enumerate(turns)]


def text_of(turn: Rollout, tokenizer: Any, decoding: Decoding) -> str:
    """Without whatever ended it."""
    stops = decoding.stop_strings if turn.finished and turn.tokens[-1] not in decoding.stop_ids else None
    written = turn.tokens[:-1] if turn.finished and not stops else turn.tokens
    text = str(tokenizer.decode(written, clean_up_tokenization_spaces=False))
    return stops.cut(text) if stops else text


def _graded(trajectory: Trajectory, grade: Grading) -> Future[Trajectory]:
    return _then(grade(trajectory.attempt), trajectory.with_grade)


def _then(first: Future[Any], go_on: Callable[[Any], Trajectory | Future[Trajectory]]) -> Future[Trajectory]:
    result = Future[Trajectory]()
    first.add_done_callback(partial(_pass_on, result, go_on))
    return result


def _pass_on(result: Future[Trajectory], go_on: Callable[[Any], Any], done: Future[Any]) -> None:
    # The result may have been cancelled meanwhile.
    with suppress(InvalidStateError):
        try:
            if isinstance(value := go_on(done.result()), Future):
                value.add_done_callback(partial(_pass_on, result, lambda own: own))
            else:
                result.set_result(value)
        except Exception as error:
            result.set_exception(error)
