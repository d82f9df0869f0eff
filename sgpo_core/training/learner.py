"""The learner: scored groups in, one update out. Its backend is torch or DeepSpeed."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import astuple, dataclass, field, replace
from functools import partial
from itertools import chain
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor
from transformers import PreTrainedModel

from sgpo_core.cost.work import Work
from sgpo_core.modeling.cpu import training_products
from sgpo_core.modeling.device_memory import GpuMemory
from sgpo_core.modeling.fusion import fused
from sgpo_core.modeling.model import ModelSpec, NamedTensors, is_packed, load_model, saved_buffers, text_parameters
from sgpo_core.modeling.names import for_files
from sgpo_core.modeling.tensor_files import TensorReader
from sgpo_core.training.frozen import frozen_policy, lessons_of
from sgpo_core.training.groups import Group, Update
from sgpo_core.training.lora import add_adapters, merged_weights
from sgpo_core.training.loss import MicroBatchLoss
from sgpo_core.training.objectives import OBJECTIVES, second_moment_limit
from sgpo_core.training.options import MemoryOptions, UpdateOptions
from sgpo_core.training.packing import Example, examples_with_signal, micro_batches, with_lessons
from sgpo_core.training.policy import Policy, Scores
from sgpo_core.training.recomputation import Recomputation
from sgpo_core.training.torch_backend import TorchBackend, not_finite

_MOMENTS = ("exp_avg", "exp_avg_sq")
_TOKEN_MEANS = ("entropy", "clip_fraction", "logprob_gap", "kl", "value_loss")


@dataclass
class _Tally:
    sums: Counter[str] = field(default_factory=Counter)
    work: Work = field(default_factory=Work)
    critic_work: Work = field(default_factory=Work)


class Learner:
    def __init__(
        self,
        model: PreTrainedModel,
        spec: ModelSpec,
        options: UpdateOptions,
        memory: MemoryOptions,
        backend: Callable[[Policy, UpdateOptions], TorchBackend],
    ) -> None:
        self.options, self._memory, self.device = options, memory, torch.device(spec.device)
        self._policy = Policy(model, options.temperature)
        if options.lora_rank:
            add_adapters(model, options)
        if OBJECTIVES[options.objective].advantage is None:
            critic = options.critic and load_model(replace(spec, folder=options.critic), torch.float32)
            self._policy.add_critic(critic or None)
        # What a padded batch keeps, or a rank's share of the experts, does not follow from the number of tokens.
        measured = memory.spend_spare_memory and is_packed(model) and memory.expert_parallel == 1
        gpu = GpuMemory(self.device) if measured else None
        self._recomputation = Recomputation(self._policy, gpu) if memory.activation_checkpointing else None
        # A backend may replace parameters with its own parts of them. It is still asked for them as they are here.
        self._parameters, self._text = list(model.named_parameters()), list(text_parameters(model))
        self._trained = [pair for pair in self._policy.named_parameters() if pair[1].requires_grad]
        self.trained_parameters = sum(parameter.numel() for _, parameter in self._trained)
        self._backend = backend(self._policy, options)
        self.writer = self._backend.writer
        self._reference, self._teacher = (
            frozen_policy(replace(spec, folder=folder), options.temperature, self.writer.ranks) if folder else None
            for folder in (spec.folder if options.kl else None, options.teacher)
        )
        if self._reference:
            self._reference.share = self._policy.share
        for policy in filter(None, (self._policy, self._reference, self._teacher)):
            policy.find_logit_rule()
        # DeepSpeed keeps a bfloat16 copy to compute with; otherwise autocast makes one.
        self._autocast = any(parameter.dtype != spec.dtype for parameter in self._policy.parameters())
        self.updates = 0

    def update(self, groups: Sequence[Group], step: int, progress: float = 0.0) -> Update:
        frozen = [own.model for own in (self._reference, self._teacher) if own]
        with ExitStack() as fast_paths:
            for model in filter(None, (self._policy.model, self._policy.critic, *frozen)):
                if self._memory.compile:
                    fast_paths.enter_context(fused(model))
                if not self._autocast:
                    fast_paths.enter_context(training_products(model))
            groups, teacher_work = self._with_lessons(groups)
            return replace(self._update(groups, step, progress), teacher_work=teacher_work)

    def _with_lessons(self, groups: Sequence[Group]) -> tuple[Sequence[Group], Work]:
        if self._teacher is None:
            return groups, Work()
        budget, rank, ranks = self._memory.micro_batch_tokens, self.writer.rank, self.writer.ranks
        return with_lessons(groups, partial(lessons_of, self._teacher, budget=budget, rank=rank, ranks=ranks))

    def _update(self, groups: Sequence[Group], step: int, progress: float) -> Update:
        options, tally = self.options, _Tally()
        split = (groups[first :: options.mini_batches] for first in range(options.mini_batches))
        parts = [self._own_share(examples) for part in split if (examples := examples_with_signal(part, options))]
        if not parts:
            return Update({"trained_tokens": 0})
        # The ratio is to the weights before the first optimizer step, so the later parts are scored now.
        with torch.no_grad():
            losses = [[self._loss(batch, self._score(batch, tally), tally) for batch in part] for part in parts[1:]]
        work, lr = (
            list(zip(parts, [[], *losses], strict=True)) * options.updates_per_batch,
            options.lr_at(step, progress),
        )
        with self._fitted_to(parts):
            norms = [self._optimizer_step(batches, own, tally, lr) for batches, own in work]
        if not any(rollout.logprobs for group in groups for rollout in group.rollouts):
            del tally.sums["logprob_gap"]
        return self._summarise(tally, len(work), {"lr": lr, "grad_norm": fmean(norms)})

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """For a sampler."""
        return merged_weights(self._policy.model, self._text, self._backend.live)

    def master_weights(self) -> NamedTensors:
        """For a checkpoint: a plain model in float32."""
        model = self._policy.model
        merged = merged_weights(model, self._parameters, self._backend.master)
        tensors = chain(((name, tensor.float()) for name, tensor in merged), saved_buffers(model))
        return for_files(model.config.model_type, tensors)

    def adapters(self) -> NamedTensors:
        """The LoRA matrices alone, in float32, under their names in the model."""
        lora = ((name, parameter) for name, parameter in self._trained if ".lora_" in name)
        return ((name.removeprefix("model."), self._backend.master(parameter)) for name, parameter in lora)

    def optimizer_state(self) -> NamedTensors:
        """Adam's moments by parameter name, and the trained parameters that a plain model has no place for."""
        for name, parameter in self._trained:
            if not _in_plain_model(name):
                yield name, self._backend.master(parameter)
            for moment in _MOMENTS:
                yield f"{name}:{moment}", self._backend.moment(parameter, moment)

    def load(self, weights: Path | None, optimizer: Path) -> None:
        """Adapters are kept with the optimizer state, so LoRA needs no weights."""
        state = TensorReader(optimizer, "optimizer")
        model = TensorReader(weights, "model") if weights else state
        self.updates = state.metadata["updates"]
        trained = self._trained
        self._backend.set_masters(
            (parameter, model[name.removeprefix("model.")] if _in_plain_model(name) else state[name])
            for name, parameter in trained
        )
        moments = ((parameter, moment, state[f"{name}:{moment}"]) for name, parameter in trained for moment in _MOMENTS)
        self._backend.set_moments(moments, self.updates)

    def close(self) -> None:
        self._backend.close()

    def _own_share(self, examples: list[Example]) -> list[list[Example]]:
        """This rank's micro-batches."""
        backend, budget, padded = self._backend, self._memory.micro_batch_tokens, not is_packed(self._policy.model)
        return micro_batches(examples, budget, backend.ranks, padded)[backend.rank :: backend.ranks]

    def _fitted_to(self, parts: list[list[list[Example]]]) -> AbstractContextManager[None]:
        # The first update compiles, and makes the optimizer's moments, so its memory says little about the others'.
        if self._recomputation is None or not self.updates:
            return nullcontext()
        return self._recomputation.fitted_to(parts, self._backend.least)

    def _loss(self, batch: list[Example], first: Scores, tally: _Tally) -> MicroBatchLoss:
        return MicroBatchLoss(batch, first, self._reference_logprobs(batch, tally), self.options)

    def _optimizer_step(
        self, batches: list[list[Example]], losses: list[MicroBatchLoss], tally: _Tally, lr: float
    ) -> float:
        """Fills in the losses if they are still empty. Returns the gradient's norm."""
        for number, batch in enumerate(batches):
            scores = self._score(batch, tally)
            if number == len(losses):
                losses.append(self._loss(batch, scores, tally))
            loss, sums = losses[number](scores)
            self._backend.backward(loss)
            tally.sums.update(sums)
            # The graph's small nodes lie between the freed activations, and would keep those gaps from joining.
            del scores, loss
        self._clip_second_moment(batches, losses, tally)
        if not self._backend.total(torch.as_tensor(tally.sums["loss"]).clone()).isfinite():
            raise not_finite("loss")
        norm = self._backend.step(lr)
        self.updates += 1
        return norm

    def _clip_second_moment(self, batches: list[list[Example]], losses: list[MicroBatchLoss], tally: _Tally) -> None:
        """The limit depends on the whole step, and is seldom needed, so clipped tokens are taken back afterwards."""
        if (bound := OBJECTIVES[self.options.objective].second_moment) is None:
            return
        squares = torch.cat([loss.squared_drift() for loss in losses])
        if (
            limit := second_moment_limit(squares, self.options.second_moment or bound, self._backend.total)
        ) is not None:
            for number, batch in enumerate(batches):
                loss, sums = losses[number].withdrawal(self._score(batch, tally), limit)
                self._backend.backward(loss)
                tally.sums.update(sums)

    def _score(self, batch: list[Example], tally: _Tally) -> Scores:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self._autocast):
            scores = self._backend.forward(batch, self.device)
        policy, again = self._policy, self._recomputation.share if self._recomputation else 0
        if not torch.is_grad_enabled():
            tally.work += policy.work
            tally.critic_work += policy.critic_work
            return scores
        # A frozen weight needs no gradient of its own, which halves its backward pass.
        passes = 2 if self.options.lora_rank else 3
        tally.work += Work(
            round(policy.work.tokens * (passes + again)),
            round(policy.work.pairs * (3 + again)),
            policy.work.logits * passes + policy.recomputed_logits,
        )
        tally.critic_work += policy.critic_work * (3 + self._memory.activation_checkpointing)
        return scores

    @torch.no_grad()
    def _reference_logprobs(self, batch: list[Example], tally: _Tally) -> Tensor | None:
        if self._reference is None:
            return None
        scores: Scores = self._reference(batch, self.device)
        tally.work += self._reference.work
        return scores.logprobs

    def _summarise(self, tally: _Tally, updates: int, metrics: dict[str, float]) -> Update:
        totals = self._backend.total(torch.stack([torch.as_tensor(x).float() for x in tally.sums.values()]))
        sums = dict(zip(tally.sums, totals.tolist(), strict=True))
        counts = torch.tensor([astuple(tally.work), astuple(tally.critic_work)], device=self.device)
        work, critic_work = (Work(*row) for row in self._backend.total(counts).tolist())
        tokens, passes = sums["tokens"], self.options.updates_per_batch
        metrics |= {name: sums[name] / tokens for name in _TOKEN_MEANS if name in sums}
        metrics |= {
            "loss": sums["loss"] / updates,
            "trained_tokens": round(tokens / passes),
            "effective_sample_size": sums["importance"] ** 2 / max(tokens * sums["importance_squared"], 1e-30),
        }
        if taught := sums.get("taught_tokens"):
            metrics |= {"taught_tokens": round(taught / passes), "teacher_kl": sums["teacher_kl"] / taught}
        return Update(metrics, work, critic_work)


def _in_plain_model(name: str) -> bool:
    return name.startswith("model.") and ".lora_" not in name
