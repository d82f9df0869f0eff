"""For suites that run vLLM in pytest's own process. It sets process-wide state, so each gets processes of its own."""

import gc
import os
import subprocess
import sys
from pathlib import Path

import torch

from support.pictures import without_pictures
from support.runs import wait_until

# One that is dropped takes the process group with it.
_samplers = []


def run_suite(path, ranks, folder):
    """Every rank runs every test. A rank that fails would leave the others waiting, so that ends them all."""
    world = {"WORLD_SIZE": str(ranks), "RENDEZVOUS": f"file://{folder}/rendezvous"}
    pytest = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", Path(__file__).parent / path]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    processes = [
        subprocess.Popen(
            [*pytest, f"--basetemp={folder / rank}", *["--exitfirst"] * (ranks > 1)],
            env=environment | world | {"RANK": rank, "LOCAL_RANK": rank},
        )
        for rank in map(str, range(ranks))
    ]
    try:
        wait_until(lambda: any(codes := [each.poll() for each in processes]) or None not in codes, "the suite", 900)
        assert [each.returncode for each in processes] == [0] * ranks
    finally:
        for each in processes:
            each.kill()


def become_rank(folder):
    """The only one, unless `run_suite` started several."""
    alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "RENDEZVOUS": f"file://{folder}/rendezvous"}
    local = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1"}
    os.environ.update(alone | dict(os.environ) | local | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"})
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    torch.distributed.init_process_group("gloo", os.environ["RENDEZVOUS"], rank=rank, world_size=ranks)
    without_pictures()
    from vllm.model_executor.models import registry

    # A process for each architecture would import vLLM again.
    registry._run_in_subprocess = lambda inspect: inspect()
    # Each engine would collect the whole heap as it ends.
    gc.unfreeze = lambda: None


def start_sampler(spec, lora_rank=None, draft_tokens=0, **options):
    """One replica over all the ranks."""
    from vllm.distributed import destroy_model_parallel

    from sgpo_core.rollout.vllm_sampler import VllmSampler

    # A mixture of experts needs a group that a dense model does not make.
    destroy_model_parallel()
    _samplers.append(VllmSampler(spec, 512, torch.distributed.get_world_size(), options, lora_rank, draft_tokens))
    return _samplers[-1]


def first_ranks(folder):
    """transformers saves a model only there."""
    torch.distributed.broadcast_object_list(folders := [folder])
    return folders[0]


def worker_of(sampler):
    [worker] = sampler._llm.collective_rpc(lambda worker: getattr(worker, "worker", worker))
    return worker
