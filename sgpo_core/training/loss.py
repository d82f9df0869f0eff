"""One micro-batch's part of the step's loss."""

from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor

from sgpo_core.training.advantages import generalised
from sgpo_core.training.lessons import Lessons
from sgpo_core.training.objectives import OBJECTIVES, reference_kl, value_loss
from sgpo_core.training.options import UpdateOptions
from sgpo_core.training.packing import Example
from sgpo_core.training.policy import Scores


class MicroBatchLoss:
    """Built from the first forward pass, which also gives the old log-probs: they need no pass of their own."""

    def __init__(
        self, examples: Sequence[Example], first: Scores, reference: Tensor | None, options: UpdateOptions
    ) -> None:
        self._options, self._objective, self._reference = options, OBJECTIVES[options.objective], reference
        self._old = old = first.logprobs.detach()
        lengths = [len(example.targets) for example in examples]
        self._owner = torch.repeat_interleave(torch.tensor(lengths)).to(old.device)
        self._weight = old.new_tensor([example.weight for example in examples])[self._owner]
        self._advantage = old.new_tensor([example.advantage for example in examples])[self._owner]
        sampled = [logprob for example in examples for logprob in example.sampler_logprobs]
        self._gap = old - old.new_tensor(sampled) if sampled else torch.zeros_like(old)
        self._importance = self._gap.exp().clamp(max=options.importance_cap)
        if first.values is not None:
            self._old_values = first.values.detach()
            self._rewarded = old.new_tensor([example.reward is not None for example in examples])[self._owner]
            rollouts = zip(self._old_values.split(lengths), examples, strict=True)
            per_rollout = (generalised(v.tolist(), own.reward or 0.0, options.gae_lambda) for v, own in rollouts)
            self._advantage = old.new_tensor(list(chain.from_iterable(per_rollout))) * self._rewarded
            self._returns = self._old_values + self._advantage
        self._lessons = Lessons(examples, old.device) if options.teacher_weight else None

    def __call__(self, scores: Scores) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss, and sums over the real tokens for the log."""
        options = self._options
        losses, clipped = self._surrogate(scores)
        drift = scores.logprobs.detach() - self._old + self._gap
        self._drift = drift.where(drift * self._advantage > 0, 0)
        logged = {
            "tokens": torch.ones_like(losses),
            "entropy": scores.entropy,
            "clip_fraction": clipped,
            "logprob_gap": self._gap.abs(),
            "importance": self._importance,
            "importance_squared": self._importance**2,
        }
        if self._reference is not None:
            logged["kl"] = reference_kl(scores.logprobs, self._reference)
            losses = losses + options.kl * logged["kl"]
        if self._lessons:
            sampled = self._importance * (scores.logprobs - self._old).exp()
            logged |= {"taught_tokens": self._lessons.taught, "teacher_kl": self._lessons.reverse_kl(scores, sampled)}
            losses = losses + options.teacher_weight * logged["teacher_kl"]
        if options.entropy:
            losses = losses - options.entropy * scores.entropy
        if scores.values is not None:
            errors = value_loss(scores.values, self._old_values, self._returns, options.value_clip)
            logged["value_loss"] = errors * self._rewarded
            losses = losses + options.value_weight * logged["value_loss"]
        loss, real = (losses * self._weight).sum(), self._weight > 0
        return loss, {"loss": loss.detach()} | {name: (x.detach() * real).sum() for name, x in logged.items()}

    def squared_drift(self) -> Tensor:
        """Of the log-ratios to the sampler in the last call, for the tokens that moved the way of their advantage."""
        return self._drift[self._drift != 0] ** 2

    def withdrawal(self, scores: Scores, limit: float) -> tuple[Tensor, dict[str, Tensor]]:
        """A loss whose gradient cancels that of the tokens whose squared drift is above the limit."""
        clipped = self._drift**2 > limit
        return -(self._surrogate(scores)[0] * self._weight * clipped).sum(), {"clip_fraction": clipped.sum()}

    def _surrogate(self, scores: Scores) -> tuple[Tensor, Tensor]:
        options, objective = self._options, self._objective
        low = objective.clip_low if options.clip_low is None else options.clip_low
        high = objective.clip_high if options.clip_high is None else options.clip_high
        ratio = objective.ratio(scores.logprobs - self._old, self._owner)
        losses, clipped = objective.surrogate(ratio, scores.logprobs, self._advantage, low, high)
        return losses * self._importance, clipped
