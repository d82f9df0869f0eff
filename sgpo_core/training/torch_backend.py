"""Where a learner's parameters live, and how a gradient becomes a step: here in one process, with AdamW."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sgpo_core.errors import SgpoError
from sgpo_core.modeling.tensor_files import ALONE
from sgpo_core.training.options import UpdateOptions
from sgpo_core.training.packing import Example
from sgpo_core.training.policy import Scores


class TorchBackend:
    """In a subclass with several ranks, all of them make every call, in the same order."""

    rank, ranks = 0, 1
    """Among those that take different micro-batches."""
    writer = ALONE

    def __init__(self, policy: nn.Module, options: UpdateOptions) -> None:
        self.module, self._max_norm = policy, options.max_grad_norm
        self._optimizer = adamw(parameter_groups(policy, options), options)

    def forward(self, examples: Sequence[Example], device: torch.device) -> Scores:
        scores: Scores = self.module(examples, device)
        return scores

    def backward(self, loss: Tensor) -> None:
        """Adds to the gradient, which is summed over micro-batches and ranks."""
        loss.backward()

    def step(self, lr: float) -> float:
        """Applies the gradient and clears it. Returns its norm before clipping, and raises if that is not finite."""
        trained = [parameter for group in self._optimizer.param_groups for parameter in group["params"]]
        try:
            norm = float(nn.utils.clip_grad_norm_(trained, self._max_norm))
            if not math.isfinite(norm):
                raise not_finite("gradient")
            self._set_rate(lr)
            self._optimizer.step()
        finally:
            self._optimizer.zero_grad()
        return norm

    def total(self, values: Tensor) -> Tensor:
        """The sum over the ranks that take different micro-batches."""
        return values

    def least(self, value: int) -> int:
        """The minimum over all ranks."""
        return value

    def live(self, parameter: nn.Parameter) -> Tensor:
        """The whole parameter, as the forward pass sees it."""
        return parameter.detach()

    def master(self, parameter: nn.Parameter) -> Tensor:
        """The whole parameter, in full precision."""
        return parameter.detach()

    def moment(self, parameter: nn.Parameter, name: str) -> Tensor:
        state: dict[str, Tensor] | None = self._optimizer.state.get(parameter)
        return state[name] if state else torch.zeros_like(parameter)

    @torch.no_grad()
    def set_masters(self, values: Iterable[tuple[nn.Parameter, Tensor]]) -> None:
        """Comes before `set_moments`."""
        for parameter, value in values:
            parameter.copy_(value)

    def set_moments(self, moments: Iterable[tuple[nn.Parameter, str, Tensor]], updates: int) -> None:
        for parameter, name, value in moments:
            state = self._optimizer.state[parameter]
            state[name] = value.to(parameter.device, copy=True)
            state["step"] = torch.tensor(float(updates), device=parameter.device)

    def close(self) -> None:
        self._optimizer.state.clear()

    def _set_rate(self, lr: float) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = lr * group["scale"]


def parameter_groups(policy: nn.Module, options: UpdateOptions) -> list[dict[str, Any]]:
    trained = [(name, parameter) for name, parameter in policy.named_parameters() if parameter.requires_grad]
    groups = [{"params": [parameter for name, parameter in trained if name.startswith("model.")], "scale": 1.0}]
    if critic := [parameter for name, parameter in trained if not name.startswith("model.")]:
        # The value head starts at zero, and would hardly leave it at a rate that is meant for fine-tuning.
        groups.append({"params": critic, "scale": options.critic_lr / options.lr if options.critic_lr else 10.0})
    return groups


def adamw(groups: list[dict[str, Any]], options: UpdateOptions) -> torch.optim.AdamW:
    return torch.optim.AdamW(groups, options.lr, weight_decay=options.weight_decay, fused=True)


def not_finite(what: str) -> SgpoError:
    return SgpoError(
        f"The {what} is not finite, so training stopped before it reached the weights. "
        "Earlier checkpoints are sound. Try a lower train.lr."
    )
