"""Ranks under ZeRO, with any sequence, tensor or expert parallelism. The process group must be up already."""

import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from functools import cache, partial
from typing import Any
from unittest.mock import patch

import deepspeed
import torch
from deepspeed import utils as fragments
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from deepspeed.runtime.zero.linear import zero3_linear_wrap
from deepspeed.utils import groups
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import init_device_mesh

from sgpo_core.modeling.cpu import return_freed_memory
from sgpo_core.modeling.model import ModelSpec
from sgpo_core.modeling.tensor_files import Writer
from sgpo_core.training.options import MemoryOptions, UpdateOptions
from sgpo_core.training.packing import FILLER, Example
from sgpo_core.training.pieces import TENSOR_PLAN, find_pieces
from sgpo_core.training.policy import Policy, Scores
from sgpo_core.training.recomputation import layers_of
from sgpo_core.training.sequence_parallel import Ulysses
from sgpo_core.training.torch_backend import TorchBackend, adamw, not_finite, parameter_groups

_TORCHS_LINEAR = nn.functional.linear
_ZERO_3_LIMITS = {
    "stage3_max_live_parameters": 10**9,
    "stage3_max_reuse_distance": 10**9,
    "sub_group_size": 10**9,
    "stage3_prefetch_bucket_size": 5 * 10**7,
    "reduce_bucket_size": 2**25,
}


class DeepSpeedBackend(TorchBackend):
    def __init__(self, policy: Policy, options: UpdateOptions, *, spec: ModelSpec, memory: MemoryOptions) -> None:
        """The policy may still be on the host, and in any type."""
        self._device, self.writer = (
            torch.device(spec.device),
            Writer(distributed.get_rank(), distributed.get_world_size()),
        )
        # Its shared-memory collectives for CPUs would need a compiler, and gloo serves as well.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        # Its collectives would repeat this until it filled the log's tail, which is what a dead rank's error shows.
        warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
        if memory.zero_stage == 3 and self._device.type == "cpu":
            return_freed_memory()
        # Torch's own saves a view of the gathered weight, which ZeRO-3 cannot free.
        self._linear = zero3_linear_wrap if memory.zero_stage == 3 else _TORCHS_LINEAR
        for layer in layers_of(policy) if memory.zero_stage == 3 and memory.activation_checkpointing else ():
            layer.forward = partial(_as_recomputed, layer, layer.forward)
        self._replicas, together = _groups(self._device.type, memory.sequence_parallel * memory.tensor_parallel)
        self.rank, self.ranks = self._replicas.rank(), self._replicas.size()
        # DeepSpeed averages over these, but the loss has its whole denominator already.
        self._averaged = self.writer.ranks // memory.tensor_parallel
        if memory.sequence_parallel > 1:
            policy.share = Ulysses(together)
        plain = {name: (parameter, parameter.shape) for name, parameter in policy.named_parameters()}
        self.module = self._engine = self._start(policy, options, spec, memory)
        divided = (
            groups._get_expert_parallel_group(f"ep_size_{memory.expert_parallel}")
            if memory.expert_parallel > 1
            else together
        )
        held = dict(policy.named_parameters())
        self._pieces = {own: find_pieces(name, shape, held, divided) for name, (own, shape) in plain.items()}
        for replaced in self._pieces.keys() - set(held.values()):
            replaced.data = replaced.new_empty(0)
        self._idle_step()
        if memory.zero_stage < 3:
            # DeepSpeed looks for all moments as soon as the first group has stepped, and so misses the critic's.
            self._engine.optimizer._relink_hp_params_optimizer_state()
        self._set_updates(0)

    def forward(self, examples: Sequence[Example], device: torch.device) -> Scores:
        with patch.object(nn.functional, "linear", self._linear):
            return super().forward(examples, device)

    def backward(self, loss: Tensor) -> None:
        self._engine.backward(loss * self._averaged, scale_wrt_gas=False)

    def step(self, lr: float) -> float:
        self._set_rate(lr)
        self._engine.step()
        norm = float(self._engine.get_global_grad_norm())
        # DeepSpeed reports a norm that overflowed as -1.
        if not math.isfinite(norm) or norm < 0 or not self._engine.was_step_applied():
            raise not_finite("gradient")
        return norm

    def total(self, values: Tensor) -> Tensor:
        distributed.all_reduce(values, group=self._replicas)
        return values

    def least(self, value: int) -> int:
        everyones = torch.tensor(value, device=self._device)
        distributed.all_reduce(everyones, distributed.ReduceOp.MIN)
        return int(everyones)

    def live(self, parameter: nn.Parameter) -> Tensor:
        return self._pieces[parameter].whole(_gathered)

    def master(self, parameter: nn.Parameter) -> Tensor:
        if not parameter.requires_grad:
            return self.live(parameter)
        return self._pieces[parameter].whole(fragments.safe_get_full_fp32_param).detach()

    def moment(self, parameter: nn.Parameter, name: str) -> Tensor:
        return self._pieces[parameter].whole(lambda own: fragments.safe_get_full_optimizer_state(own, name)).detach()

    def set_masters(self, values: Iterable[tuple[nn.Parameter, Tensor]]) -> None:
        for parameter, whole in values:
            for part, value in self._pieces[parameter].divided(whole):
                if hasattr(part, "ds_id"):
                    fragments.safe_set_local_fp32_param(part, _partition(part, value))
                else:
                    fragments.safe_set_full_fp32_param(part, value)
        self._idle_step()

    def set_moments(self, moments: Iterable[tuple[nn.Parameter, str, Tensor]], updates: int) -> None:
        for parameter, name, whole in moments:
            for part, value in self._pieces[parameter].divided(whole):
                if hasattr(part, "ds_id"):
                    fragments.safe_set_local_optimizer_state(part, _partition(part, value), name)
                else:
                    fragments.safe_set_full_optimizer_state(part, value, name)
        self._set_updates(updates)

    def close(self) -> None:
        self._engine.destroy()
        for parameter in self._engine.module.parameters():
            if hasattr(parameter, "ds_tensor"):  # ZeRO-3's shard, which would outlive the engine.
                parameter.ds_tensor.data = parameter.ds_tensor.new_empty(0)

    def _start(self, policy: Policy, options: UpdateOptions, spec: ModelSpec, memory: MemoryOptions) -> Any:
        config = _config(options, spec, memory, sum(parameter.numel() for parameter in policy.parameters()))
        if memory.zero_stage == 3 and memory.tensor_parallel == memory.expert_parallel == 1:
            _partition_as_read(policy, spec, config)
        elif spec.dtype == torch.float32:
            policy.float()

        def optimizer(_: object) -> torch.optim.Optimizer:
            """Called once the model is divided."""
            own = parameter_groups(policy, options)
            if memory.expert_parallel > 1:
                named = [group | {"name": str(number)} for number, group in enumerate(own)]
                own = split_params_into_different_moe_groups_for_optimizer(named)
            self._optimizer = adamw(own, options)
            self._optimizer.register_step_pre_hook(_refuse_non_finite)
            return self._optimizer

        engine = deepspeed.initialize(model=policy, optimizer=optimizer, config=config)[0]
        if memory.tensor_parallel > 1:
            # It can compare only tensors, and the ranks work out their micro-batches from the same groups.
            engine.first_dataloader_check.remove()
        return engine

    def _idle_step(self) -> None:
        """Changes no weight. It makes DeepSpeed create the moments, and copy the masters to the live weights."""
        scores = self.forward([FILLER], self._device)
        self.backward(torch.cat([score for score in scores if score is not None]).sum() * 0)
        self.step(lr=0.0)

    def _set_updates(self, updates: int) -> None:
        for state in self._optimizer.state.values():
            state["step"].fill_(updates)


def _as_recomputed(layer: nn.Module, forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """A checkpointed layer saves nothing, and must compute just as it will again in the backward pass."""
    with patch.object(nn.functional, "linear", _TORCHS_LINEAR) if layer.training else nullcontext():
        return forward(*arguments, **options)


@cache
def _groups(device: str, width: int) -> list[distributed.ProcessGroup]:
    """The ranks that take other micro-batches than this one, and its neighbours, which take the same."""
    return init_device_mesh(device, (distributed.get_world_size() // width, width)).get_all_groups()


def _partition_as_read(policy: nn.Module, spec: ModelSpec, config: dict[str, Any]) -> None:
    """One parameter at a time, where DeepSpeed would first put the whole model on the device."""
    zero = deepspeed.zero.Init(config_dict_or_path=config, dtype=spec.dtype)
    for parameter in policy.parameters():
        parameter.data = parameter.data.to(spec.device, spec.dtype, copy=True)
        zero._convert_to_zero_parameters([parameter])
    for buffer in policy.buffers():
        buffer.data = buffer.data.to(spec.device)


def _gathered(parameter: nn.Parameter) -> Tensor:
    if not hasattr(parameter, "ds_id"):
        return parameter.detach()
    with deepspeed.zero.GatheredParameters([parameter]):
        return parameter.detach().clone()


def _partition(parameter: Any, value: Tensor) -> Tensor:
    """This rank's part under ZeRO-3. DeepSpeed's own setter fails where the ranks do not divide a tensor."""
    size = parameter.ds_tensor.ds_numel
    own = value.flatten()[size * distributed.get_rank(parameter.ds_process_group) :][:size]
    return nn.functional.pad(own, (0, size - len(own)))


def _refuse_non_finite(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    gradients = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
    if not nn.utils.get_total_norm(gradients).isfinite():
        raise not_finite("gradient")


def _config(options: UpdateOptions, spec: ModelSpec, memory: MemoryOptions, parameters: int) -> dict[str, Any]:
    zero: dict[str, Any] = {"stage": memory.zero_stage, "overlap_comm": False, "reduce_bucket_size": 2**25}
    if memory.zero_stage == 3:
        # DeepSpeed's own limits would let a rank keep all of a model of a billion parameters.
        zero |= {name: min(limit, max(2**20, parameters // 32)) for name, limit in _ZERO_3_LIMITS.items()}
        # It would replace the function for good, and so for a sampler in this process too.
        zero["memory_efficient_linear"] = False
    if memory.offload:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": spec.device != "cpu"}
    parallel: dict[str, Any] = {}
    if memory.tensor_parallel > 1:
        parallel["tensor_parallel"] = {"autotp_size": memory.tensor_parallel, "partition_config": TENSOR_PLAN}
    if memory.expert_parallel > 1:
        parallel["expert_parallel"] = {"enabled": True, "autoep_size": memory.expert_parallel}
    return parallel | {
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
