"""One rank's sampler and learner, which stay in memory from stage to stage."""

import gc
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from sgpo_core.modeling.cpu import reuse_freed_memory
from sgpo_core.modeling.model import ModelSpec, load_model
from sgpo_core.rollout.sampler import Decoding, Request, Rollouts, Sampler
from sgpo_core.rollout.torch_sampler import TorchSampler
from sgpo_core.training import checkpoint
from sgpo_core.training.groups import Group, Update
from sgpo_core.training.learner import Learner
from sgpo_core.training.options import UpdateOptions
from sgpo_core.training.torch_backend import TorchBackend
from sgpo_core.workers.layout import Base, Layout


class Engines:
    def __init__(self, layout: Layout, base: Base, device: str) -> None:
        self._layout = layout
        self._spec = ModelSpec(base.folder, device, layout.precision, base.trust_remote_code)
        self._learner: Learner | None = None
        self._folder: str | None = base.folder
        """Where the sampler's weights came from, or None once they are a learner's."""
        if device == "cpu":
            reuse_freed_memory()
        if layout.sampler == "vllm":
            from sgpo_core.rollout.vllm_sampler import VllmSampler

            self._sampler: Sampler = VllmSampler(self._spec, base.context, layout.tensor_parallel, layout.vllm)
        else:
            self._sampler = TorchSampler(load_model(self._spec), layout.max_samples)

    def use_weights(self, folder: str) -> None:
        """Ends any training, and gives the sampler a saved model of the base's architecture."""
        self._drop_learner()
        if folder != self._folder:
            self._folder = None
            self._sampler.load_weights(load_model(replace(self._spec.on_host(), folder=folder)).named_parameters(), 0)
            self._folder = folder

    def sample(self, requests: Sequence[Request], decoding: Decoding) -> Rollouts:
        return self._sampler.sample(requests, decoding)

    def start_training(self, options: UpdateOptions, state: tuple[Path, Path] | None, version: int) -> None:
        """From the base model, or from saved weights and optimizer state."""
        self._drop_learner()
        self._sampler.sleep()
        self._learner = self._new_learner(options, overwritten=state is not None)
        if state is not None:
            self._learner.load(*state)
        self.sync(version)

    def update(self, groups: Sequence[Group], step: int) -> Update:
        self._sampler.sleep()
        return self._training().update(groups, step)

    def sync(self, version: int) -> None:
        self._folder = None
        self._sampler.load_weights(self._training().weights(), version)

    def save(self, weights: Path, optimizer: Path, in_background: bool) -> Future[None]:
        return checkpoint.save(self._training(), weights, optimizer, in_background=in_background)

    def close(self) -> None:
        self._drop_learner()
        self._sampler.close()

    def _training(self) -> Learner:
        assert self._learner is not None, "start_training comes first"
        return self._learner

    def _new_learner(self, options: UpdateOptions, overwritten: bool) -> Learner:
        layout, spec = self._layout, self._spec
        if layout.learner == "deepspeed":
            from sgpo_core.training.deepspeed_backend import DeepSpeedBackend

            backend = partial(DeepSpeedBackend, spec=spec, memory=layout.memory)
            return Learner(load_model(spec), spec, options, layout.memory, backend)
        if options.lora_rank:
            model = load_model(spec)
        elif isinstance(self._sampler, TorchSampler) and spec.dtype == torch.float32:
            # One copy of the model serves both, and a sync has nothing to move.
            if not overwritten:
                self.use_weights(spec.folder)
            model = self._sampler.model
        else:
            model = load_model(spec, torch.float32)
        return Learner(model, spec, options, layout.memory, TorchBackend)

    def _drop_learner(self) -> None:
        if self._learner is not None:
            self._learner.close()
            self._learner = None
            gc.collect()
