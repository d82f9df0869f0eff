"""The teacher's term of the loss."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from sgpo_core.training.packing import Example
from sgpo_core.training.policy import Scores


class Lessons:
    """Those of one micro-batch, which may have none."""

    def __init__(self, examples: Sequence[Example], device: torch.device) -> None:
        self.taught = torch.tensor([bool(own.lesson) for own in examples for _ in own.targets], device=device)
        taught = [(own.lesson, np.array(own.targets)[:, None]) for own in examples if own.lesson]
        parts = [(own.logprobs, own.choice_logprobs, (own.choices != drawn).all(1)) for own, drawn in taught]
        self._teachers = [torch.as_tensor(np.concatenate(own), device=device) for own in zip(*parts, strict=True)]

    def reverse_kl(self, scores: Scores, weight_of_drawn: Tensor) -> Tensor:
        """An unbiased estimate at each target, and of its gradient: a token's advantage is log q - log p.

        Taken from the drawn token alone, that is noisy, and seldom meets the token that the teacher wants. So the
        teacher's choices each count by their probability, and the drawn token stands for all the others.
        """
        kl = torch.zeros_like(scores.logprobs)
        if not self._teachers:
            # ZeRO-3 gathers weights for each output that has a gradient, so all ranks must use the same ones.
            return kl + scores.choice_logprobs.sum()
        of_drawn, of_choices, is_another = self._teachers
        own = scores.choice_logprobs.view_as(of_choices)
        choices = (own.exp() * (own.detach() - of_choices)).sum(1)
        others = weight_of_drawn[self.taught] * (scores.logprobs.detach()[self.taught] - of_drawn) * is_another
        return kl.masked_scatter(self.taught, choices + others)
