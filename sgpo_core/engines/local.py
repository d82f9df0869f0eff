"""The sampler and the learner of this process, which stay in memory from stage to stage."""

import gc
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import TYPE_CHECKING

import torch

from sgpo_core.config.defaults import VLLM_SHARE_ALONE
from sgpo_core.engines.layout import Base, Layout
from sgpo_core.engines.protocol import Engines, SavedState
from sgpo_core.errors import InputError
from sgpo_core.modeling.adapter_files import write_adapter
from sgpo_core.modeling.cpu import limit_threads, reuse_freed_memory, using_threads
from sgpo_core.modeling.device_memory import high_water_mark
from sgpo_core.modeling.model import ModelSpec, NamedTensors, load_model, mapped_model, text_parameters
from sgpo_core.modeling.reward_model import Encoding, RewardModel
from sgpo_core.rollout.checksums import Checksum, digests_of, recorded
from sgpo_core.rollout.draft_trial import fault_of_drafts
from sgpo_core.rollout.sample_queue import LocalQueue
from sgpo_core.rollout.sampler import Decoding, Request, Rollout, Sampler
from sgpo_core.rollout.torch_sampler import TorchSampler
from sgpo_core.rollout.transfer import BrokenTransfer, Route, Transfer, describe
from sgpo_core.training.checkpoint import Saver
from sgpo_core.training.groups import Group, Update
from sgpo_core.training.learner import Learner
from sgpo_core.training.lora import with_adapter_merged, write_trial_adapter
from sgpo_core.training.options import UpdateOptions
from sgpo_core.training.torch_backend import TorchBackend

if TYPE_CHECKING:
    from sgpo_core.rollout.vllm_sampler import VllmSampler

_VLLM_ALONE = {"gpu_memory_utilization": VLLM_SHARE_ALONE, "enable_sleep_mode": False}


class LocalEngines(Engines):
    def __init__(self, layout: Layout, base: Base, device: str) -> None:
        self._layout, self._base = layout, base
        self._spec = ModelSpec(base.folder, device, layout.precision, base.trust_remote_code)
        self._learner: Learner | None = None
        self._saver: Saver | None = None
        self._reward_model: RewardModel | None = None
        self._folder: str | None = base.folder
        """Where the sampler's weights came from, or None once they are a learner's."""
        if not Path(base.folder).is_dir():
            raise InputError(f"A node does not see {base.folder}. The model, or HF_HOME, must be on a shared disk.")
        if device == "cpu":
            limit_threads()
            reuse_freed_memory()
        self._threads, self._peak_memory = torch.get_num_threads(), 0
        self._transfer = Transfer(0 if layout.learner else 1 + int(os.environ["RANK"]), torch.device(device))
        self._sampler: Sampler
        """A rank that only learns has none."""
        self._vllm: VllmSampler | None = None
        self._torch: TorchSampler | None = None
        if layout.sampler == "vllm":
            from sgpo_core.rollout import vllm_sampler

            options = (_VLLM_ALONE if layout.samplers and device != "cpu" else {}) | layout.vllm
            # Asleep, it would lose the keys and values of its unfinished answers.
            options |= {"enable_sleep_mode": False} if layout.continuous else {}
            self._vllm = vllm_sampler.VllmSampler(
                self._spec, base.context, layout.tensor_parallel, options, base.lora_rank, layout.draft_tokens
            )
            self._sampler = self._vllm
        elif layout.sampler:
            self._sampler = self._torch = TorchSampler(load_model(self._spec), layout.max_samples, layout.draft_tokens)
        if layout.in_process:
            self.queue = LocalQueue(self._sampler)

    def use_weights(self, folder: str, adapter: str | None = None, version: int = 0) -> None:
        self._drop_learner()
        if adapter and self._layout.merges_adapters:
            model = load_model(replace(self._spec, folder=folder, device="cpu"))
            self._load(text_parameters(with_adapter_merged(model, adapter)), version)
        else:
            self._hold(folder, Path(adapter) if adapter else None, version)

    def rehearse_sync(self) -> None:
        self.use_weights(self._base.folder)
        if self._vllm is None:
            return
        self._vllm.rehearse_sync()
        if self._base.lora_rank:
            with TemporaryDirectory(prefix="sgpo-adapter-") as folder:
                write_trial_adapter(Path(folder), self._spec, self._base.lora_rank)
                self._vllm.rehearse_adapter(Path(folder))

    def fault_of_drafts(self) -> str | None:
        return fault_of_drafts(self._sampler) if self._sampler.draft_tokens else None

    def slots(self) -> int:
        return self._sampler.slots

    def decode(
        self, added: Mapping[Decoding, Mapping[int, Request]], aborted: Collection[int], steps: int
    ) -> tuple[list[Rollout], int, float]:
        """A rank's burst. Returns the samples that ended, and the passes and seconds that it took."""
        sampler, passes, started = self._sampler, self._sampler.passes, perf_counter()
        sampler.abort(aborted)
        for decoding, requests in added.items():
            sampler.add(requests, decoding)
        ended = [rollout for _ in range(steps) if sampler.busy for rollout in sampler.step()]
        return ended, sampler.passes - passes, perf_counter() - started

    def start_training(self, options: UpdateOptions, state: SavedState | None, version: int) -> None:
        self._drop_learner()
        with self._learners_turn():
            self._learner = self._new_learner(options, overwritten=state is not None)
            if state is not None:
                self._learner.load(*state)
        self._saver = Saver(self._learner, self._base.name if options.start in (None, self._base.folder) else "")
        if self._layout.continuous and self._torch:
            # The gradients and AdamW's moments do not exist yet when the cache is first sized.
            self._torch.spared_bytes = 12 * self._learner.trained_parameters // self._layout.ranks
        if self._layout.sampler:
            self.sync(version)

    def update(self, groups: Sequence[Group], step: int, progress: float = 0.0) -> Update:
        with self._learners_turn():
            return self._training().update(groups, step, progress)

    def sync(self, version: int) -> None:
        learner = self._training()
        if self._layout.sends_adapter(self._base, learner.options.lora_rank):
            start, alpha = learner.options.start or self._base.folder, learner.options.lora_alpha
            self._load_adapter(start, learner.adapters(), alpha, version)
        else:
            self._load(learner.weights(), version)

    def write_adapter(self, folder: Path) -> None:
        self._saving().save_adapter(folder)

    def describe_weights(self, adapter: bool) -> list[tuple[str, list[int], str]]:
        return describe(self._outgoing(adapter))

    def send_weights(self, route: Route, adapter: bool) -> dict[str, int] | None:
        """To samplers in other processes. Returns the checksums on the rank that sends, and None if they died."""
        weights, digests = self._outgoing(adapter), None
        if self._training().writer.rank == 0:
            with suppress(BrokenTransfer):
                digests = self._transfer.send(route, weights)
        # Gathering a tensor takes every rank.
        for _ in weights:
            pass
        return digests

    def receive_weights(self, route: Route, version: int, adapted: tuple[str, float] | None) -> dict[str, int]:
        """Returns the checksums of what arrived. For an adapter, `adapted` is the folder under it, and its alpha."""
        tensors, checksums = self._transfer.receive(route), dict[str, Checksum]()
        if adapted:
            self._load_adapter(adapted[0], recorded(tensors, checksums), adapted[1], version)
        elif self._torch:
            # It keeps each tensor as it came, so reading them back checks the way here too.
            self._folder, checksums = None, self._torch.copy_weights(tensors, version)
        else:
            self._load(recorded(tensors, checksums), version)
        return digests_of(checksums)

    def reward_scores(self, folder: str, inputs: Sequence[Encoding]) -> tuple[list[float], int]:
        if self._reward_model is None or self._reward_model.folder != folder:
            self._reward_model = None
            self._reward_model = RewardModel(replace(self._spec, folder=folder), self._layout.memory.micro_batch_tokens)
        return self._reward_model.scores(inputs)

    def save(self, weights: Path | None, optimizer: Path | None, in_background: bool) -> Future[None]:
        with using_threads(self._threads):
            return self._saving().save(weights, optimizer, in_background=in_background)

    def peak_memory(self) -> int:
        self._peak_memory = max(self._peak_memory, high_water_mark(torch.device(self._spec.device)))
        return self._peak_memory

    def close(self) -> None:
        """For engines in the caller's process. A rank ends by being killed."""
        self._drop_learner()
        del self._sampler, self._torch, self.queue

    @contextmanager
    def _learners_turn(self) -> Iterator[None]:
        """Each engine gives memory back before the other's turn, so the peak is read in between."""
        self.peak_memory()
        if self._layout.sampler:
            self._sampler.sleep()
        # vLLM leaves torch one thread, and an offloaded optimizer needs them all.
        with using_threads(self._threads):
            yield
        self.peak_memory()

    def _outgoing(self, adapter: bool) -> Iterator[tuple[str, torch.Tensor]]:
        if adapter:
            return iter(self._training().adapters())
        return ((name, tensor.to(self._spec.dtype)) for name, tensor in self._training().weights())

    def _load_adapter(self, under: str, matrices: NamedTensors, alpha: float, version: int) -> None:
        # vLLM takes adapters only as files.
        with TemporaryDirectory(prefix="sgpo-adapter-") as folder:
            write_adapter(Path(folder), matrices, alpha)
            self._hold(under, Path(folder), version)

    def _hold(self, folder: str, adapter: Path | None, version: int) -> None:
        if folder != self._folder:
            self._load(text_parameters(mapped_model(replace(self._spec, folder=folder))), version)
            self._folder = folder
        self._sampler.load_adapter(adapter, version)

    def _load(self, weights: NamedTensors, version: int) -> None:
        self._folder = None
        self._sampler.load_weights(weights, version)

    def _training(self) -> Learner:
        assert self._learner is not None, "start_training comes first"
        return self._learner

    def _saving(self) -> Saver:
        assert self._saver is not None, "start_training comes first"
        return self._saver

    def _new_learner(self, options: UpdateOptions, overwritten: bool) -> Learner:
        layout, spec = self._layout, replace(self._spec, folder=options.start or self._spec.folder)
        if layout.learner == "deepspeed":
            from sgpo_core.training.deepspeed_backend import DeepSpeedBackend

            backend = partial(DeepSpeedBackend, spec=spec, memory=layout.memory)
            # peft rounds new adapters to the type of their layers, which must be the same as in one process.
            model = load_model(replace(spec, device="cpu")) if options.lora_rank else mapped_model(spec)
            return Learner(model, spec, options, layout.memory, backend)
        if options.lora_rank:
            model = load_model(spec)
        elif self._torch and spec.dtype == torch.float32:
            # One copy of the model serves both, and a sync has nothing to move.
            if not overwritten:
                self.use_weights(spec.folder)
            model = self._torch.model
        else:
            model = load_model(spec, torch.float32)
        return Learner(model, spec, options, layout.memory, TorchBackend)

    def _drop_learner(self) -> None:
        self.peak_memory()
        if self._learner is not None:
            self._learner.close()
            self._learner = self._saver = None
            gc.collect()
