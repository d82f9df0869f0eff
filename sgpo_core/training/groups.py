"""What goes into a learner, and what comes out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress, count, pairwise
from math import fsum, inf

import numpy as np
from numpy.typing import NDArray

from sgpo_core.cost.work import Work

TEACHERS_CHOICES = 16
"""The tokens that a teacher names at each position. A vLLM server gives up to 20 unless it is told otherwise."""


@dataclass(frozen=True, eq=False)
class Lesson:
    """What a teacher makes of the tokens that the policy wrote in one context. Each array has a row for each."""

    logprobs: NDArray[np.float32]
    choices: NDArray[np.int64]
    """The tokens that it finds likeliest there."""
    choice_logprobs: NDArray[np.float32]


@dataclass(frozen=True)
class Completion:
    tokens: Sequence[int]
    """All that follow the prompt."""
    logprobs: Sequence[float]
    """The sampler's, one for each token. Empty where the text was given rather than sampled."""
    mask: Sequence[bool] | None = None
    """Which tokens the policy wrote; None is all. The others, such as a tool's, are context only."""
    starts: Sequence[int] = ()
    """Where in `tokens` a new context begins, with a prompt of its own. It sees nothing of what came before."""
    taught: bool = False
    """Whether a teacher has a say in it, even if it is unjudged."""
    lessons: Sequence[Lesson] = ()
    """One for each context, once the teacher has been asked."""

    def contexts(self, prompt: Sequence[int]) -> Iterator[tuple[Sequence[int], "Completion"]]:
        """Each with its prompt."""
        if not (self.starts and self.mask):
            yield prompt, self
            return
        for number, (start, end) in enumerate(pairwise([0, *self.starts, len(self.tokens)])):
            if start < end:
                own = slice(self.mask.index(True, start), end)
                part = Completion(self.tokens[own], self.logprobs[own], self.mask[own])
                yield self.tokens[start : own.start] if number else prompt, part


@dataclass(frozen=True)
class Group:
    problem_id: str
    prompt: Sequence[int]
    rollouts: list[Completion]
    rewards: list[float]
    successes: list[bool]
    """The best rollouts by the verifier and the added functions; where those tie, the right ones."""
    unjudged: frozenset[int] = frozenset()
    """Rollouts that could not be scored. They are no evidence either way, so their rewards are left out."""
    max_advantage: float = inf
    """The size that a strategy clips their advantages to."""
    task_rewards: Sequence[float | None] = ()
    """By the verifier and the added functions alone."""

    def ranked(self) -> "Group":
        """With the best rollouts as its successes, unless all are equally good."""
        earned = {reward for reward in self.task_rewards if reward is not None}
        return replace(self, successes=[own == max(earned) for own in self.task_rewards]) if len(earned) > 1 else self

    def judged(self) -> "Group":
        return self.only([index for index in range(len(self.rollouts)) if index not in self.unjudged])

    def likeliest(self, *kinds: Sequence[bool]) -> "Group":
        """Of each kind of rollout, the one that the sampler found likeliest."""
        likelihoods = [fsum(rollout.logprobs) for rollout in self.rollouts]
        return self.only([max(compress(count(), kind), key=likelihoods.__getitem__) for kind in kinds])

    def without_logprobs(self) -> "Group":
        return replace(self, rollouts=[replace(rollout, logprobs=()) for rollout in self.rollouts])

    def only(self, kept: Sequence[int]) -> "Group":
        """These rollouts, which count as judged."""
        rollouts, rewards = [self.rollouts[i] for i in kept], [self.rewards[i] for i in kept]
        successes = [self.successes[i] for i in kept]
        return replace(
            self, rollouts=rollouts, rewards=rewards, successes=successes, unjudged=frozenset(), task_rewards=()
        )

    @property
    def mixed(self) -> bool:
        return 0 < sum(self.successes) < len(self.successes) - len(self.unjudged)


@dataclass(frozen=True)
class Update:
    metrics: dict[str, float]
    work: Work = field(default_factory=Work)
    """Of the policy and of the reference, which has its shape."""
    critic_work: Work = field(default_factory=Work)
    teacher_work: Work = field(default_factory=Work)
