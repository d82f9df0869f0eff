"""Drives a worker group directly."""

from contextlib import closing

from sgpo_core.cluster.engines import Engines
from sgpo_core.cluster.layout import Base, Layout
from sgpo_core.cluster.remote import RemoteEngines
from sgpo_core.cluster.split import SplitEngines
from sgpo_core.modeling.tensor_files import TensorReader


def engines_for(folder, logs, lora_rank=None, **layout):
    layout, base = Layout(**layout), Base(str(folder), 512, lora_rank=lora_rank)
    if layout.in_process:
        return closing(Engines(layout, base, "cpu"))
    return closing((SplitEngines if layout.separate else RemoteEngines)(layout, base, logs))


def saved(engines, folder):
    """Saves the learner's state, and returns all its tensors."""
    folder.mkdir()
    engines.save(folder, folder, False).result()
    return {name: tensor for stem in ("model", "optimizer") for name, tensor in TensorReader(folder, stem).items()}
