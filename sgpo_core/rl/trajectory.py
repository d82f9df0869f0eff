"""One episode on one problem, and the training data that a group of them gives."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import reduce
from itertools import pairwise
from math import fsum
from operator import add
from typing import Any

from sgpo_core.cost.work import Drafted, Work
from sgpo_core.rewards.grade import DIGITS, Attempt, Dialogue, Failure, Grade, Origin, Score, Verdict
from sgpo_core.rollout.sampler import Rollout
from sgpo_core.training.groups import Completion, Group


@dataclass(frozen=True)
class Problem:
    id: str
    prompt: Sequence[int]
    question: str = ""
    gold: str = ""
    columns: str = "{}"
    """The row's other columns, as a JSON object."""
    expected_tokens: float = 0
    """Of an answer, where a profile tells."""
    origin: Origin = field(default_factory=Origin)

    def attempt(
        self, text: str, finished: bool, tokens: Sequence[int] = (), episode: "EpisodeRecord | None" = None
    ) -> Attempt:
        attempt = Attempt(text, self.gold, finished, self.columns, self.question, self.origin, tokens)
        if episode is None:
            return attempt
        return replace(attempt, outcome=episode.outcome, dialogue=episode.dialogue(text))


@dataclass(frozen=True)
class EpisodeRecord:
    """What tools, an environment or a controller add to a trajectory."""

    transcript: str
    turns: int
    tool_calls: int
    tool_errors: Sequence[str]
    """The replies to calls that were malformed, or that raised."""
    outcome: Score
    """The environment's own reward, or why the episode failed."""
    messages: tuple[dict[str, Any], ...] = ()
    """All that follow the prompt, as a chat: the model's turns with their `tool_calls`, and the replies to them."""
    plain_transcript: str = ""
    """Without special tokens, as verl gives it to a reward function."""

    def dialogue(self, answer: str) -> Dialogue:
        """Of a controller's several conversations, only the use of tools is kept, so that no draft is graded."""
        if not any(one["role"] == other["role"] == "assistant" for one, other in pairwise(self.messages)):
            return Dialogue(self.messages, self.plain_transcript or self.transcript)
        calls = [message for message in self.messages if message["role"] == "tool" or message.get("tool_calls")]
        return Dialogue([*calls, {"role": "assistant", "content": answer}], answer)

    def dump(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def load(cls, text: str) -> "EpisodeRecord":
        fields = json.loads(text)
        outcome = Failure(**fields["outcome"]) if isinstance(fields["outcome"], dict) else fields["outcome"]
        return cls(**fields | {"outcome": outcome, "messages": tuple(fields.get("messages", ()))})


@dataclass(frozen=True)
class Trajectory:
    problem: Problem
    index: int = 0
    """Its place in its group."""
    tokens: tuple[int, ...] = ()
    """All that follow the prompt, exactly as they were sampled or observed."""
    mask: tuple[bool, ...] = ()
    """Which tokens the policy wrote."""
    logprobs: tuple[float, ...] = ()
    """The sampler's, and 0 for a token that the policy did not write."""
    versions: tuple[int, ...] = ()
    """For each token, how many training steps the policy had taken."""
    starts: tuple[int, ...] = ()
    """Where in `tokens` a new context begins, as when a controller calls the policy in another role."""
    text: str = ""
    """The final answer, without its stop token."""
    finished: bool = False
    """False if it ran into a limit on tokens or turns."""
    episode: EpisodeRecord | None = None
    work: Work = field(default_factory=Work)
    drafted: Drafted = field(default_factory=Drafted)
    grade: Grade = field(default_factory=lambda: Grade(Verdict.NO_ANSWER, None))
    rewards: Mapping[str, float] = field(default_factory=dict)
    """By name, with their weights applied."""
    scores: Mapping[str, Score] = field(default_factory=dict)
    """Of the added functions, by name and as they gave them."""

    @property
    def reward(self) -> float:
        # `sum` rounds differently from one version of Python to the next.
        total = reduce(add, self.rewards.values(), 0.0)
        return round(total, DIGITS) if self.scores else total

    @property
    def right(self) -> bool:
        return self.grade.verdict is Verdict.RIGHT

    @property
    def judged(self) -> bool:
        """An answer on which the verifier failed, or which is not its task, is neither right nor wrong."""
        return self.grade.verdict not in (Verdict.ERROR, Verdict.NOT_APPLICABLE)

    @property
    def rewarded(self) -> bool:
        """Whether something scored it, and nothing failed on it."""
        if self.grade.verdict is Verdict.ERROR or any(isinstance(score, Failure) for score in self.scores.values()):
            return False
        return self.judged or any(score is not None for score in self.scores.values())

    @property
    def task_reward(self) -> float:
        """What the verifier and the added functions make of it, without penalties or a reward model."""
        if not self.scores:
            return self.grade.reward
        return round(
            fsum(self.rewards[name] for name in ("verifier", *(f"reward/{own}" for own in self.scores))), DIGITS
        )

    @property
    def attempt(self) -> Attempt:
        return self.problem.attempt(self.text, self.finished, self.tokens, self.episode)

    @property
    def length(self) -> int:
        """The tokens that the policy wrote."""
        return sum(self.mask)

    @property
    def longest(self) -> int:
        """The most that it wrote in one context, which is what the token limit applies to."""
        return max(sum(self.mask[start:end]) for start, end in pairwise([0, *self.starts, len(self.mask)]))

    def with_turn(self, turn: Rollout, text: str) -> "Trajectory":
        longer = self._extended(turn.tokens, [True] * len(turn.tokens), turn.logprobs, turn.versions)
        return replace(
            longer, text=text, finished=turn.finished, work=self.work + turn.work, drafted=self.drafted + turn.drafted
        )

    def with_observation(self, tokens: Sequence[int]) -> "Trajectory":
        return self._extended(tokens, [False] * len(tokens), [0.0] * len(tokens), self.versions[-1:] * len(tokens))

    def with_context(self, other: "Trajectory") -> "Trajectory":
        """Followed by one that has a prompt of its own."""
        own, prompt = self, other.problem.prompt
        if self.tokens or list(prompt) != list(self.problem.prompt):
            own = self._extended(prompt, [False] * len(prompt), [0.0] * len(prompt), other.versions[:1] * len(prompt))
            own = replace(own, starts=(*self.starts, len(self.tokens)))
        return own.followed_by(other)

    def followed_by(self, other: "Trajectory") -> "Trajectory":
        longer = self._extended(other.tokens, other.mask, other.logprobs, other.versions)
        return replace(longer, work=self.work + other.work, drafted=self.drafted + other.drafted)

    def with_grade(self, grade: Grade) -> "Trajectory":
        return replace(self, grade=grade, rewards={"verifier": grade.reward}, scores={})

    def _extended(
        self, tokens: Sequence[int], mask: Sequence[bool], logprobs: Sequence[float], versions: Sequence[int]
    ) -> "Trajectory":
        return replace(
            self,
            tokens=(*self.tokens, *tokens),
            mask=(*self.mask, *mask),
            logprobs=(*self.logprobs, *logprobs),
            versions=(*self.versions, *versions),
        )


def group_of(trajectories: Sequence[Trajectory]) -> Group:
    """What a strategy and a learner see of one problem's trajectories."""
    problem = trajectories[0].problem
    return Group(
        problem.id,
        problem.prompt,
        [
            Completion(each.tokens, each.logprobs, None if all(each.mask) else each.mask, each.starts)
            for each in trajectories
        ],
        [each.reward for each in trajectories],
        [each.rewarded and each.right for each in trajectories],
        frozenset(place for place, each in enumerate(trajectories) if not each.rewarded),
        task_rewards=[each.task_reward if each.rewarded else None for each in trajectories],
    ).ranked()
