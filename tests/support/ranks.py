"""Drives a worker group directly."""

import re
from contextlib import closing, contextmanager
from dataclasses import replace

import psutil

from sgpo_core.cluster.group import start_engines
from sgpo_core.cluster.layout import Base, Layout
from sgpo_core.cluster.placement import Placement
from sgpo_core.modeling.tensor_files import TensorReader
from sgpo_core.rollout.sample_queue import LocalQueue, sample_all


@contextmanager
def engines_for(folder, logs, lora_rank=None, **layout):
    layout, base = Layout(threads="1", **layout), Base(str(folder), 512, lora_rank=lora_rank)
    with closing(Placement(layout)) as placement, closing(start_engines(layout, base, logs, placement)) as engines:
        yield engines


def sample_on(engines, requests, decoding):
    """Of engines or a bare sampler. The rollouts are in order, and each has its request's place."""
    groups = sample_all(engines.queue if hasattr(engines, "queue") else LocalQueue(engines), requests, decoding)
    return [replace(rollout, request=place) for place, group in enumerate(groups) for rollout in group]


def process_of(log):
    """The latest that wrote this rank's log."""
    return psutil.Process(int(re.findall(r"is process (\d+)", log.read_text())[-1]))


def saved(engines, folder):
    """Saves the learner's state, and returns all its tensors."""
    folder.mkdir()
    engines.save(folder, folder, False).result()
    return {name: tensor for stem in ("model", "optimizer") for name, tensor in TensorReader(folder, stem).items()}
