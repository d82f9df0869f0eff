"""Drives a worker group directly."""

import multiprocessing
import os
import re
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import mkdtemp
from unittest.mock import patch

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

    def scratch():
        return Path(mkdtemp(dir=logs))

    with (
        closing(Placement(layout)) as placement,
        closing(start_engines(layout, base, logs, placement, scratch)) as engines,
    ):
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
    return stored(folder)


def stored(folder):
    return {name: tensor for stem in ("model", "optimizer") for name, tensor in TensorReader(folder, stem).items()}


def on_ranks(work, count, cases, folder):
    """Gives each case to this function of `support.sharded`, in so many ranks. Returns each rank's results."""
    # A fork of a process that has imported DeepSpeed starts at once.
    forks = multiprocessing.get_context("forkserver")
    forks.set_forkserver_preload(["support.sharded", __name__])
    ranks = [forks.Process(target=_rank, args=(work, rank, count, cases, folder)) for rank in range(count)]
    try:
        with patch.dict(os.environ, PYTHONPATH=str(Path(__file__).parents[1])):
            for rank in ranks:
                rank.start()
        wait_until(lambda: any(codes := [rank.exitcode for rank in ranks]) or None not in codes, "the ranks", 900)
        assert [rank.exitcode for rank in ranks] == [0] * count
    finally:
        for rank in ranks:
            rank.kill()
    return [torch.load(folder / f"{rank}.pt", weights_only=False) for rank in range(count)]


def _rank(work, rank, count, cases, folder):
    from support import sharded

    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count))
    os.environ["GLOO_SOCKET_IFNAME"] = interface_of(LOOPBACK)
    torch.distributed.init_process_group("gloo", init_method=f"file://{folder}/meeting", rank=rank, world_size=count)
    torch.save([getattr(sharded, work)(*case) for case in cases], folder / f"{rank}.pt")


def assert_same_state(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)
    # The moments are far smaller than that, so they are also compared by size.
    for name in [name for name in expected if ":exp_avg" in name]:
        assert (actual[name] - expected[name]).norm() <= 1e-3 * expected[name].norm() + 1e-9, name
