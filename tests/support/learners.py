"""Learners for tests."""

import torch

from sgpo_core.modeling.model import ModelSpec, load_model
from sgpo_core.training.learner import Learner
from sgpo_core.training.options import MemoryOptions, UpdateOptions
from sgpo_core.training.torch_backend import TorchBackend


class RecordingBackend(TorchBackend):
    """Keeps each step's gradient, as it was before clipping."""

    def step(self, lr):
        self.gradients = {n: p.grad.clone() for n, p in self.module.named_parameters() if p.grad is not None}
        return super().step(lr)


def make_learner(folder, memory=None, device="cpu", precision="float32", **options):
    spec = ModelSpec(str(folder), device, precision)
    model = load_model(ModelSpec(str(folder), device))
    options = UpdateOptions(**{"lr": 1e-3, "max_tokens": 32} | options)
    return Learner(model, spec, options, memory or MemoryOptions(), RecordingBackend)


def gradients(learner):
    return {name.removeprefix("model."): value for name, value in learner._backend.gradients.items()}


def state(learner):
    return {name: tensor.clone() for name, tensor in (*learner.master_weights(), *learner.optimizer_state())}


def assert_gradient(learner, model, loss):
    loss.backward()
    expected = {name: parameter.grad for name, parameter in model.named_parameters()}
    torch.testing.assert_close({name: gradients(learner)[name] for name in expected}, expected, atol=1e-5, rtol=1e-3)
