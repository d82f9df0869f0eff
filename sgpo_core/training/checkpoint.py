"""Writes a learner's state while training goes on."""

from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from sgpo_core.modeling.model import NamedTensors
from sgpo_core.modeling.tensor_files import write_tensors
from sgpo_core.training.learner import Learner


def save(learner: Learner, weights: Path, optimizer: Path, *, in_background: bool) -> Future[None]:
    """The learner may change once this returns. Writing in the background takes a copy in host memory."""
    model_tensors, optimizer_tensors, updates = learner.master_weights(), learner.optimizer_state(), learner.updates

    def write(model_tensors: NamedTensors, optimizer_tensors: NamedTensors) -> None:
        write_tensors(weights, "model", model_tensors)
        write_tensors(optimizer, "optimizer", optimizer_tensors, updates=updates)

    if not learner.writes:
        # Gathering a tensor takes every rank.
        for tensors in (model_tensors, optimizer_tensors):
            for _ in tensors:
                pass
    elif in_background:
        writer = ThreadPoolExecutor(1, "checkpoint")
        written = writer.submit(write, _copies(model_tensors), _copies(optimizer_tensors))
        writer.shutdown(wait=False)
        return written
    else:
        write(model_tensors, optimizer_tensors)
    done: Future[None] = Future()
    done.set_result(None)
    return done


def _copies(tensors: NamedTensors) -> NamedTensors:
    return [(name, tensor.to("cpu", copy=True)) for name, tensor in tensors]
