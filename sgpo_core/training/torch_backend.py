"""One process, with float32 weights and AdamW."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from sgpo_core.training.backend import adamw, not_finite, set_rate
from sgpo_core.training.options import UpdateOptions


class TorchBackend:
    rank, ranks = 0, 1

    def __init__(self, policy: nn.Module, options: UpdateOptions) -> None:
        self.module = policy
        self._optimizer = adamw(policy, options)
        self._max_norm = options.max_grad_norm

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def step(self, lr: float) -> float:
        trained = [parameter for group in self._optimizer.param_groups for parameter in group["params"]]
        try:
            norm = float(nn.utils.clip_grad_norm_(trained, self._max_norm))
            if not math.isfinite(norm):
                raise not_finite("gradient")
            set_rate(self._optimizer, lr)
            self._optimizer.step()
        finally:
            self._optimizer.zero_grad()
        return norm

    def total(self, values: Tensor) -> Tensor:
        return values

    def live(self, parameter: nn.Parameter) -> Tensor:
        return parameter.detach()

    def master(self, parameter: nn.Parameter) -> Tensor:
        return parameter.detach()

    def moment(self, parameter: nn.Parameter, name: str) -> Tensor:
        state: dict[str, Tensor] | None = self._optimizer.state.get(parameter)
        return state[name] if state else torch.zeros_like(parameter)

    @torch.no_grad()
    def set_masters(self, values: Iterable[tuple[nn.Parameter, Tensor]]) -> None:
        for parameter, value in values:
            parameter.copy_(value)

    def set_moments(self, moments: Iterable[tuple[nn.Parameter, str, Tensor]], updates: int) -> None:
        for parameter, name, value in moments:
            state = self._optimizer.state[parameter]
            state[name] = value.to(parameter.device, copy=True)
            state["step"] = torch.tensor(float(updates), device=parameter.device)

    def close(self) -> None:
        self._optimizer.state.clear()
