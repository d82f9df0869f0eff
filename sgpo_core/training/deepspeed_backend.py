"""Data-parallel ranks under ZeRO. The process group must be up already."""

import math
import warnings
from collections.abc import Iterable
from typing import Any

import deepspeed
import torch
from deepspeed import utils as fragments
from torch import Tensor, distributed, nn

from sgpo_core.modeling.model import ModelSpec
from sgpo_core.training.options import MemoryOptions, UpdateOptions
from sgpo_core.training.packing import FILLER
from sgpo_core.training.torch_backend import TorchBackend, not_finite


class DeepSpeedBackend(TorchBackend):
    def __init__(self, policy: nn.Module, options: UpdateOptions, *, spec: ModelSpec, memory: MemoryOptions) -> None:
        self.rank, self.ranks = distributed.get_rank(), distributed.get_world_size()
        self._device = torch.device(spec.device)
        # Its shared-memory collectives for CPUs would need a compiler, and gloo serves as well.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        # Its collectives would repeat this until it filled the log's tail, which is what a dead rank's error shows.
        warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
        super().__init__(policy, options)
        self._optimizer.register_step_pre_hook(_refuse_non_finite)
        config = _config(options, spec, memory)
        self._engine: Any = deepspeed.initialize(model=policy, optimizer=self._optimizer, config=config)[0]
        self.module = self._engine
        self._idle_step()
        if memory.zero_stage < 3:
            # DeepSpeed looks for all moments as soon as the first group has stepped, and so misses the critic's.
            self._engine.optimizer._relink_hp_params_optimizer_state()
        self._set_updates(0)

    def backward(self, loss: Tensor) -> None:
        # DeepSpeed averages over ranks, but the loss has its whole denominator already.
        self._engine.backward(loss * self.ranks, scale_wrt_gas=False)

    def step(self, lr: float) -> float:
        self._set_rate(lr)
        self._engine.step()
        norm = float(self._engine.get_global_grad_norm())
        # DeepSpeed reports a norm that overflowed as -1.
        if not math.isfinite(norm) or norm < 0 or not self._engine.was_step_applied():
            raise not_finite("gradient")
        return norm

    def total(self, values: Tensor) -> Tensor:
        distributed.all_reduce(values)
        return values

    def live(self, parameter: nn.Parameter) -> Tensor:
        if not hasattr(parameter, "ds_id"):
            return parameter.detach()
        with deepspeed.zero.GatheredParameters([parameter]):
            return parameter.detach().clone()

    def master(self, parameter: nn.Parameter) -> Tensor:
        if not parameter.requires_grad:
            return self.live(parameter)
        value: Tensor = fragments.safe_get_full_fp32_param(parameter)
        return value.detach()

    def moment(self, parameter: nn.Parameter, name: str) -> Tensor:
        value: Tensor = fragments.safe_get_full_optimizer_state(parameter, name)
        return value.detach()

    def set_masters(self, values: Iterable[tuple[nn.Parameter, Tensor]]) -> None:
        for parameter, value in values:
            if hasattr(parameter, "ds_id"):
                fragments.safe_set_local_fp32_param(parameter, self._partition(value))
            else:
                fragments.safe_set_full_fp32_param(parameter, value)
        self._idle_step()

    def set_moments(self, moments: Iterable[tuple[nn.Parameter, str, Tensor]], updates: int) -> None:
        for parameter, name, value in moments:
            if hasattr(parameter, "ds_id"):
                fragments.safe_set_local_optimizer_state(parameter, self._partition(value), name)
            else:
                fragments.safe_set_full_optimizer_state(parameter, value, name)
        self._set_updates(updates)

    def close(self) -> None:
        self._engine.destroy()
        for parameter in self._engine.module.parameters():
            if hasattr(parameter, "ds_tensor"):  # ZeRO-3's shard, which would outlive the engine.
                parameter.ds_tensor.data = parameter.ds_tensor.new_empty(0)

    def _partition(self, value: Tensor) -> Tensor:
        """This rank's part under ZeRO-3. DeepSpeed's own setter fails where the ranks do not divide a tensor."""
        return nn.functional.pad(value.flatten(), (0, -value.numel() % self.ranks)).chunk(self.ranks)[self.rank]

    def _idle_step(self) -> None:
        """Changes no weight. It makes DeepSpeed create the moments, and copy the masters to the live weights."""
        scores = self.module([FILLER], self._device)
        self.backward(torch.cat([score for score in scores if score is not None]).sum() * 0)
        self.step(lr=0.0)

    def _set_updates(self, updates: int) -> None:
        for state in self._optimizer.state.values():
            state["step"].fill_(updates)


def _refuse_non_finite(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    gradients = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
    if not nn.utils.get_total_norm(gradients).isfinite():
        raise not_finite("gradient")


def _config(options: UpdateOptions, spec: ModelSpec, memory: MemoryOptions) -> dict[str, Any]:
    zero: dict[str, Any] = {"stage": memory.zero_stage, "overlap_comm": False, "reduce_bucket_size": 2**25}
    if memory.offload:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": spec.device != "cpu"}
    return {
        "train_micro_batch_size_per_gpu": 1,
        # The number of micro-batches varies from step to step.
        "managed_gradient_accumulation": False,
        "gradient_clipping": options.max_grad_norm,
        "zero_optimization": zero,
        "zero_force_ds_cpu_optimizer": False,
        "bf16": {"enabled": spec.precision == "bfloat16"},
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
    }
