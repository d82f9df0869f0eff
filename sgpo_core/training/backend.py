"""What differs between learners: where the parameters live, and how a gradient becomes a step."""

from collections.abc import Iterable
from typing import Protocol

import torch
from torch import Tensor, nn

from sgpo_core.errors import SgpoError
from sgpo_core.training.options import UpdateOptions

MOMENTS = ("exp_avg", "exp_avg_sq")


class Backend(Protocol):
    """With several ranks, all of them make every call, in the same order."""

    module: nn.Module
    """The policy, as it must be called."""
    rank: int
    ranks: int

    def backward(self, loss: Tensor) -> None:
        """Adds to the gradient, which is summed over micro-batches and ranks."""

    def step(self, lr: float) -> float:
        """Applies the gradient and clears it. Returns its norm before clipping, and raises if that is not finite."""

    def total(self, values: Tensor) -> Tensor:
        """The sum over ranks."""

    def live(self, parameter: nn.Parameter) -> Tensor:
        """The whole parameter, as the forward pass sees it."""

    def master(self, parameter: nn.Parameter) -> Tensor:
        """The whole parameter, in full precision."""

    def moment(self, parameter: nn.Parameter, name: str) -> Tensor: ...

    def set_masters(self, values: Iterable[tuple[nn.Parameter, Tensor]]) -> None:
        """Comes before `set_moments`."""

    def set_moments(self, moments: Iterable[tuple[nn.Parameter, str, Tensor]], updates: int) -> None: ...

    def close(self) -> None: ...


def adamw(module: nn.Module, options: UpdateOptions) -> torch.optim.AdamW:
    """A group's `scale` is its rate over the policy's."""
    trained = [(name, parameter) for name, parameter in module.named_parameters() if parameter.requires_grad]
    policy = [parameter for name, parameter in trained if name.startswith("model.")]
    critic = [parameter for name, parameter in trained if not name.startswith("model.")]
    groups = [{"params": policy, "scale": 1.0}]
    if critic:
        # The value head starts at zero, and would hardly leave it at a rate that is meant for fine-tuning.
        groups.append({"params": critic, "scale": options.critic_lr / options.lr if options.critic_lr else 10.0})
    return torch.optim.AdamW(groups, options.lr, weight_decay=options.weight_decay, fused=True)


def set_rate(optimizer: torch.optim.Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr * group["scale"]


def not_finite(what: str) -> SgpoError:
    return SgpoError(
        f"The {what} is not finite, so training stopped before it reached the weights. "
        "Earlier checkpoints are sound. Try a lower train.lr."
    )
