"""Loss variants, each a combination of an advantage, a ratio, a surrogate and a normalisation.

Tensors are flat over the tokens that the policy wrote in a micro-batch; `owner` is the rollout of each token.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from sgpo_core.training import advantages
from sgpo_core.training.groups import Group


@dataclass(frozen=True)
class StepSize:
    """The whole step's counts, skipped rollouts included, so the loss does not depend on packing or ranks."""

    rollouts: int
    tokens: int
    max_tokens: int


def per_token(length: int, step: StepSize) -> float:
    return 1 / step.tokens


def per_rollout(length: int, step: StepSize) -> float:
    return 1 / (step.rollouts * length)


def per_budget(length: int, step: StepSize) -> float:
    return 1 / (step.rollouts * step.max_tokens)


def token_ratio(log_ratio: Tensor, owner: Tensor) -> Tensor:
    return log_ratio.exp()


def rollout_ratio(log_ratio: Tensor, owner: Tensor) -> Tensor:
    return (_rollout_means(log_ratio, owner) * owner.bincount()[owner]).exp()


def geometric_ratio(log_ratio: Tensor, owner: Tensor) -> Tensor:
    return _rollout_means(log_ratio, owner).exp()


def _rollout_means(values: Tensor, owner: Tensor) -> Tensor:
    """Each token keeps its own gradient. Through the mean, a rollout's importance weights would be averaged away."""
    fixed = values.detach()
    means = torch.zeros_like(fixed).index_add(0, owner, fixed)[owner] / owner.bincount()[owner]
    return means + (values - fixed)


def clipped(ratio: Tensor, logprob: Tensor, advantage: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    """The loss of each token, and whether it was clipped."""
    free, bounded = ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage
    return -torch.minimum(free, bounded), bounded < free


def capped_weight(ratio: Tensor, logprob: Tensor, advantage: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    """Clips the weight instead of the update, so every token keeps a gradient."""
    weight = ratio.detach().clamp(1 - low, 1 + high)
    return -weight * advantage * logprob, weight != ratio


def likelihood(ratio: Tensor, logprob: Tensor, advantage: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    return -advantage * logprob, torch.zeros_like(logprob, dtype=torch.bool)


def unclipped(ratio: Tensor, logprob: Tensor, advantage: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    return -ratio * advantage, torch.zeros_like(logprob, dtype=torch.bool)


def second_moment_limit(squares: Tensor, bound: float, total: Callable[[Tensor], Tensor]) -> float | None:
    """M2PO: the cap on these squared log-ratios that brings their mean down to `bound`, or None if it is there.

    `total` sums over the ranks, each of which has its own tokens.
    """
    count, whole = total(torch.stack([squares.new_tensor(len(squares)), squares.sum()])).tolist()
    if whole <= bound * count:
        return None
    # Each round caps the tokens above the last limit, and spends what the others leave on them.
    limit, capped = bound, None
    while True:
        above = squares > limit
        many, rest = total(torch.stack([above.sum(), squares[~above].sum()])).tolist()
        if many == capped or not many:
            return limit
        limit, capped = max(limit, (bound * count - rest) / many), many


def reference_kl(logprob: Tensor, reference: Tensor) -> Tensor:
    """The estimate that is never negative, as in DeepSeekMath."""
    gap = reference - logprob
    return gap.exp() - gap - 1


def value_loss(value: Tensor, old: Tensor, target: Tensor, clip: float) -> Tensor:
    bounded = old + (value - old).clamp(-clip, clip)
    return 0.5 * torch.maximum((value - target) ** 2, (bounded - target) ** 2)


@dataclass(frozen=True)
class Objective:
    advantage: Callable[[Group], list[float]] | None
    """None leaves it to a critic."""
    ratio: Callable[[Tensor, Tensor], Tensor]
    surrogate: Callable[[Tensor, Tensor, Tensor, float, float], tuple[Tensor, Tensor]]
    normalisation: Callable[[int, StepSize], float]
    clip_low: float = 0.2
    clip_high: float = 0.2
    second_moment: float | None = None
    """M2PO's bound, which clips by how far the whole step has drifted from the sampler."""


OBJECTIVES = {
    "dapo": Objective(advantages.standardised, token_ratio, clipped, per_token, clip_high=0.28),
    "grpo": Objective(advantages.standardised, token_ratio, clipped, per_rollout),
    "dr_grpo": Objective(advantages.centred, token_ratio, clipped, per_budget),
    "rloo": Objective(advantages.leave_one_out, rollout_ratio, clipped, per_rollout),
    "gspo": Objective(advantages.standardised, geometric_ratio, clipped, per_rollout, 3e-4, 4e-4),
    "cispo": Objective(advantages.standardised, token_ratio, capped_weight, per_token, 1.0, 4.0),
    "m2po": Objective(advantages.standardised, token_ratio, unclipped, per_token, second_moment=0.04),
    "rft": Objective(advantages.successes_only, token_ratio, likelihood, per_token),
    "masked_grpo": Objective(advantages.standardised_successes, token_ratio, clipped, per_token),
    "pos_neg": Objective(advantages.signs, token_ratio, clipped, per_token),
    "ppo": Objective(None, token_ratio, clipped, per_token),
}
