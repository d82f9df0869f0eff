"""Drives a worker group directly."""

import os
import re
import subprocess
import sys
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import psutil
import torch

from sgpo_core.engines.group import start_engines
from sgpo_core.engines.layout import Base, Layout
from sgpo_core.engines.ray.network import LOOPBACK, interface_of
from sgpo_core.engines.ray.placement import Placement
from sgpo_core.modeling.tensor_files import TensorReader
from sgpo_core.rollout.sample_queue import LocalQueue, sample_all
from support.runs import wait_until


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


def run_ranks(script, count, cases, folder):
    """Gives these cases to the ranks of a script among the tests, and returns what the first one saved."""
    torch.save(cases, folder / "cases.pt")
    shared = {"WORLD_SIZE": str(count), "DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": interface_of(LOOPBACK)}
    ranks = [
        subprocess.Popen(
            [sys.executable, Path(__file__).parents[1] / script, rank, folder],
            env=os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank, "OMP_NUM_THREADS": "1"},
        )
        for rank in map(str, range(count))
    ]
    try:
        wait_until(lambda: any(codes := [rank.poll() for rank in ranks]) or None not in codes, "the ranks", 900)
        assert [rank.returncode for rank in ranks] == [0] * count
    finally:
        for rank in ranks:
            rank.kill()
    return torch.load(folder / "0.pt", weights_only=False)


def assert_same_state(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)
    # The moments are far smaller than that, so they are also compared by size.
    for name in [name for name in expected if ":exp_avg" in name]:
        assert (actual[name] - expected[name]).norm() <= 1e-3 * expected[name].norm() + 1e-9, name
