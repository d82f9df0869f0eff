"""Peak memory from loading to export, in one process and on each of four ZeRO-3 ranks, in float32.

It counts a process's own pages above those that it had after its imports. Mapped files belong to the system's cache.
"""

import os
import subprocess
import sys
import tempfile
import threading
import time
from functools import partial
from pathlib import Path

import psutil
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from sgpo_core.modeling.model import ModelSpec, load_model, mapped_model
from sgpo_core.training.checkpoint import Saver
from sgpo_core.training.groups import Completion, Group
from sgpo_core.training.learner import Learner
from sgpo_core.training.options import MemoryOptions, UpdateOptions
from sgpo_core.training.torch_backend import TorchBackend

SHAPE = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "vocab_size": 4096}
GROUP = Group("", [1], [Completion([token] * 4, [-8.0] * 4) for token in range(4)], [1, 0] * 2, [True, False] * 2)


def own_bytes():
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def rank_main(folder, rank, ranks):
    spec, memory = ModelSpec(str(folder / "model")), MemoryOptions(zero_stage=3)
    load, backend = partial(load_model, spec), TorchBackend
    if ranks > 1:
        from sgpo_core.training.deepspeed_backend import DeepSpeedBackend

        torch.distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=ranks)
        load, backend = partial(mapped_model, spec), partial(DeepSpeedBackend, spec=spec, memory=memory)
    before, seen, peaks = own_bytes(), [], {}

    def watch():
        while True:
            seen.append(own_bytes())
            time.sleep(0.01)

    def note(part):
        peaks[part] = round((max([*seen, own_bytes()]) - before) / 1e9, 2)
        seen.clear()

    threading.Thread(target=watch, daemon=True).start()
    learner, state = Learner(load(), spec, UpdateOptions(1e-6, 4), memory, backend), folder / f"state-{ranks}"
    note("load")
    for step in (1, 2):
        learner.update([GROUP], step)
    note("update")
    state.mkdir(exist_ok=True)
    Saver(learner).save(state, state, in_background=False)
    note("save and export")
    if ranks > 1:
        torch.distributed.barrier()
    learner.load(state, state)
    note("resume")
    print(f"rank {rank} of {ranks}, GB: {peaks}", flush=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        rank_main(Path(sys.argv[1]), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
        sys.exit()
    with tempfile.TemporaryDirectory() as scratch:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **SHAPE), dtype=torch.bfloat16)
        model.save_pretrained(Path(scratch, "model"))
        print(f"{model.num_parameters():,} parameters")
        del model
        for count in (1, 4):
            shared = os.environ | {"WORLD_SIZE": str(count), "DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo"}
            places = ({"RANK": own, "LOCAL_RANK": own, "OMP_NUM_THREADS": "1"} for own in map(str, range(count)))
            started = [subprocess.Popen([sys.executable, __file__, scratch], env=shared | own) for own in places]
            if any([process.wait() for process in started]):  # noqa: C419
                sys.exit("A rank failed.")
