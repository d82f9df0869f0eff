"""From scored groups to micro-batches of nearly equal cost."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain, compress, islice, pairwise, repeat
from math import ceil
from typing import TypeVar

from sgpo_core.cost.work import Work
from sgpo_core.modeling.tree import common_prefix
from sgpo_core.training.groups import Completion, Group, Lesson
from sgpo_core.training.objectives import OBJECTIVES, Objective, StepSize
from sgpo_core.training.options import UpdateOptions

T = TypeVar("T")


@dataclass(frozen=True)
class Example:
    prompt: Sequence[int]
    completion: Sequence[int]
    sampler_logprobs: Sequence[float]
    """One for each target, or none where the completion was given rather than sampled."""
    reward: float | None
    """None where only a teacher has a say."""
    advantage: float
    weight: float
    """Each target's share of the step's loss."""
    mask: Sequence[bool] | None = None
    lesson: Lesson | None = None

    @property
    def targets(self) -> Sequence[int]:
        """The tokens that the policy wrote. No others are scored."""
        return _masked(self.completion, self.mask)

    @property
    def predicting(self) -> list[int]:
        """The place in `inputs` that predicts each target."""
        first = len(self.prompt) - 1
        return list(_masked(range(first, first + len(self.completion)), self.mask))

    @property
    def inputs(self) -> list[int]:
        """The last token is only ever a target."""
        return [*self.prompt, *self.completion[:-1]]


# ZeRO needs every rank to run as many micro-batches. A rank that has too few runs this, whose gradient is zero.
FILLER = Example([0], [0], [], 0.0, 0.0, 0.0)


def examples_with_signal(groups: Sequence[Group], options: UpdateOptions) -> list[Example]:
    objective = OBJECTIVES[options.objective]
    lengths = [len(_masked(rollout.tokens, rollout.mask)) for group in groups for rollout in group.rollouts]
    step = StepSize(len(lengths), sum(lengths), options.max_tokens)
    all_have_gradient = bool(options.kl or options.entropy) or objective.advantage is None
    examples: list[Example] = []
    for group in groups:
        for rollout, reward, advantage in _with_advantages(group, objective):
            length = len(_masked(rollout.tokens, rollout.mask))
            if length and (advantage or rollout.taught or (all_have_gradient and reward is not None)):
                weight = objective.normalisation(length, step)
                examples += _examples(group.prompt, rollout, reward, advantage, weight)
    return examples


def with_lessons(
    groups: Sequence[Group], teacher: Callable[[list[Example]], tuple[list[Lesson], Work]]
) -> tuple[list[Group], Work]:
    """On their taught rollouts."""
    asked = [[*_examples(group.prompt, own)] for group in groups for own in group.rollouts if own.taught]
    if not asked:
        return list(groups), Work()
    lessons, work = teacher([*chain.from_iterable(asked)])
    rest, contexts = iter(lessons), map(len, asked)

    def scored(rollout: Completion) -> Completion:
        return replace(rollout, lessons=[*islice(rest, next(contexts))]) if rollout.taught else rollout

    return [replace(group, rollouts=[*map(scored, group.rollouts)]) for group in groups], work


def _with_advantages(group: Group, objective: Objective) -> Iterator[tuple[Completion, float | None, float]]:
    """Each rollout with its reward and its advantage."""
    if (judged := group.judged()).rollouts:
        advantages = objective.advantage(judged) if objective.advantage else [0.0] * len(judged.rollouts)
        advantages = [max(-group.max_advantage, min(group.max_advantage, own)) for own in advantages]
        yield from zip(judged.rollouts, judged.rewards, advantages, strict=True)
    yield from ((group.rollouts[place], None, 0.0) for place in sorted(group.unjudged))


def _examples(
    prompt: Sequence[int], rollout: Completion, reward: float | None = None, advantage: float = 0, weight: float = 0
) -> Iterator[Example]:
    """One for each of its contexts."""
    for (context, own), lesson in zip(rollout.contexts(prompt), rollout.lessons or repeat(None), strict=False):
        yield Example(context, own.tokens, _masked(own.logprobs, own.mask), reward, advantage, weight, own.mask, lesson)


def _masked(values: Sequence[T], mask: Sequence[bool] | None) -> Sequence[T]:
    return values if mask is None else list(compress(values, mask))


def micro_batches(
    examples: Sequence[Example], budget: int, ranks: int = 1, padded: bool = False
) -> list[list[Example]]:
    """A multiple of `ranks` micro-batches, of at most `budget` tokens unless one example has more.

    Packed, distinct tokens count, and examples that share a prefix land together. Padded, the padding counts too, and
    examples of similar length land together.
    """
    ordered = sorted(examples, key=lambda example: [-len(example.inputs)] if padded else example.inputs)
    inputs = [example.inputs for example in ordered]
    fresh = [len(tokens) - common_prefix(previous, tokens) for previous, tokens in pairwise([[], *inputs])]
    before = [0, *accumulate(fresh)]

    def size(first: int, last: int) -> int:
        rest = (last - first) * len(inputs[first]) if padded else before[last + 1] - before[first + 1]
        return len(inputs[first]) + rest

    def cut(limit: int) -> list[int]:
        starts = [0]
        for index in range(1, len(ordered)):
            if size(starts[-1], index) > limit:
                starts.append(index)
        return starts

    count = ranks * ceil(len(cut(budget)) / ranks)
    # The lowest limit that needs no more micro-batches evens them out.
    starts = cut(bisect_left(range(budget), True, key=lambda limit: len(cut(limit)) <= count))
    batches = [ordered[start:end] for start, end in pairwise([*starts, len(ordered)])]
    return batches + [[FILLER]] * (count - len(batches))
