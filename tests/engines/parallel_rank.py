"""One of four ranks that train each case in turn, save it halfway, and resume from one process's state."""

import gc
import sys
from functools import partial
from pathlib import Path

import torch

from sgpo_core.modeling.model import ModelSpec, mapped_model
from sgpo_core.training import checkpoint
from sgpo_core.training.deepspeed_backend import DeepSpeedBackend
from sgpo_core.training.learner import Learner


def train(model, precision, memory, options, steps, folder):
    spec = ModelSpec(model, precision=precision)
    learner = Learner(mapped_model(spec), spec, options, memory, partial(DeepSpeedBackend, spec=spec, memory=memory))
    updates = [learner.update(groups, number) for number, groups in enumerate(steps, 1)]
    checkpoint.save(learner, folder / "trained", folder / "trained", in_background=True).result()
    synced = {name: tensor.clone() for name, tensor in learner.weights()}
    learner.load(folder / "half", folder / "half")
    learner.update(steps[-1], len(steps))
    checkpoint.save(learner, folder / "resumed", folder / "resumed", in_background=False)
    learner.close()
    return updates, synced


if __name__ == "__main__":
    # DeepSpeed collects garbage dozens of times as it starts.
    gc.freeze()
    rank, scratch = int(sys.argv[1]), Path(sys.argv[2])
    torch.distributed.init_process_group("gloo", init_method=f"file://{scratch}/meeting", rank=rank, world_size=4)
    torch.save([train(*case) for case in torch.load(scratch / "cases.pt", weights_only=False)], scratch / f"{rank}.pt")
