"""Writes a learner's state while training goes on."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import chain
from pathlib import Path

from sgpo_core.modeling.adapter_files import write_adapter
from sgpo_core.modeling.model import NamedTensors
from sgpo_core.modeling.tensor_files import write_tensors
from sgpo_core.training.learner import Learner
from sgpo_core.training.options import ADAPTER


def save(
    learner: Learner, weights: Path | None, optimizer: Path | None, *, in_background: bool, base_name: str = ""
) -> Future[None]:
    """The learner may change once this returns. Writing in the background takes a copy in host memory.

    Under LoRA, `weights` gets the merged model and the folder ADAPTER. With None, `optimizer` gets that folder.
    """
    options = learner.options
    holder = weights or optimizer
    assert holder and (weights or options.lora_rank), "only adapters can be saved without the weights"
    parts: dict[Callable[[NamedTensors], None], NamedTensors] = {}
    if weights:
        parts[partial(write_tensors, weights, "model")] = learner.master_weights()
    if options.lora_rank:
        folder = holder / ADAPTER
        parts[partial(write_adapter, folder, alpha=options.lora_alpha, base_name=base_name)] = learner.adapters()
    if optimizer:
        parts[partial(write_tensors, optimizer, "optimizer", updates=learner.updates)] = learner.optimizer_state()

    def write_all() -> None:
        for write, tensors in parts.items():
            write(tensors)

    if not learner.writes:
        # Gathering a tensor takes every rank.
        for _ in chain(*parts.values()):
            pass
    elif in_background:
        parts = {write: _copies(tensors) for write, tensors in parts.items()}
        writer = ThreadPoolExecutor(1, "checkpoint")
        written = writer.submit(write_all)
        writer.shutdown(wait=False)
        return written
    else:
        write_all()
    done: Future[None] = Future()
    done.set_result(None)
    return done


def _copies(tensors: NamedTensors) -> NamedTensors:
    return [(name, tensor.to("cpu", copy=True)) for name, tensor in tensors]
