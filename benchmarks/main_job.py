"""The main job on the tuned path: a served deployment, a pretrained model, real vLLM, and ZeRO-3 on two Ray ranks.

    python benchmarks/main_job.py SVAMP.json FOLDER

It profiles, plans, trains, evaluates and exports a slice of SVAMP, and then trains with a new α. It takes two GPUs if
there are any, and otherwise the CPU, for which `make test-vllm` builds an environment with vLLM in .venv-vllm.
"""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import polars as pl
import torch
from transformers import AutoModelForCausalLM

from sgpo_core.results.runs import find_run
from sgpo_core.store.migrations import open_store

BIN = Path(sys.executable).parent
ON_THE_CPU = ["resources.gpus=0", "resources.cpu_ranks=2", "resources.vllm={kv_cache_memory_bytes=1000000000}"]
SETTINGS = [
    "model=HuggingFaceTB/SmolLM2-135M-Instruct",
    "data.limit=48",
    "eval.limit=16",
    "eval.samples=4",
    "plan.strategy=sgpo",
    "plan.epochs=1",
    "train.batch_prompts=8",
    "resources.sampler=vllm",
    "resources.learner=deepspeed",
    "resources.zero_stage=3",
    *(["resources.gpus=2"] if torch.cuda.device_count() >= 2 else ON_THE_CPU),
]


@contextmanager
def served(folder):
    """Yields the environment in which Prefect's command finds the server."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    environment, log = os.environ | {"PREFECT_HOME": str(folder / "prefect")}, folder / "serve.log"
    command = [BIN / "sgpo", "serve", "--port", str(port), "--store", folder / "store"]
    with log.open("w") as output, subprocess.Popen(command, env=environment, stdout=output, stderr=output) as server:
        environment = environment | {"PREFECT_API_URL": f"http://127.0.0.1:{port}/api"}
        try:
            inspect = [BIN / "prefect", "deployment", "inspect", "sgpo/full-pipeline"]
            while subprocess.run(inspect, env=environment, capture_output=True).returncode:
                assert server.poll() is None, log.read_text()
            yield environment
        finally:
            server.terminate()


def deployed(environment, folder, data, name, alpha):
    parameters = {"recipe": "svamp", "train_data": data, "alpha": alpha, "name": name, "overrides": SETTINGS}
    command = [
        BIN / "prefect",
        "deployment",
        "run",
        "sgpo/full-pipeline",
        "--params",
        json.dumps(parameters),
        "--watch",
    ]
    started = time.time()
    subprocess.run(command, env=environment, check=True, capture_output=True)
    run = find_run(open_store(folder / "store"), name).results()
    steps, new = run.steps, [own.role.name for own in run.stages if own.artifact.manifest.created > started]
    print(f"α = {alpha}: {time.time() - started:.0f} s, {run.phases[-1].facts['engines']}")
    print(f"  made: {', '.join(new)}")
    print(
        f"  profile: {run.profile_samples[0].cost.tokens:,} tokens in {run.profile_samples[0].facts['seconds']:.0f} s"
    )
    means = steps.select(pl.mean("seconds", "seconds_sample", "seconds_update", "seconds_sync")).row(0)
    print(f"  {len(steps)} steps of", "{:.1f} s (sampling {:.1f}, update {:.1f}, sync {:.1f})".format(*means))
    print(f"  largest log-prob gap: {steps['logprob_gap'].max():.1e}")
    print("  avg@4:", ", ".join(f"{own.policy} {own.score['avg']:.3f}" for own in run.evaluations), flush=True)
    return run, new


if __name__ == "__main__":
    data, folder = str(Path(sys.argv[1]).resolve()), Path(sys.argv[2]).resolve()
    folder.mkdir(parents=True)
    with served(folder) as environment:
        first, _ = deployed(environment, folder, data, "first", 0.1)
        second, made = deployed(environment, folder, data, "second", 0.3)
    assert "plan" in made and not [name for name in made if name.startswith(("profile", "evaluate-base"))], made
    export = [BIN / "sgpo", "export", "--run", "second", "--store", folder / "store", "--to", folder / "model"]
    subprocess.run(export, check=True)
    base, trained = (AutoModelForCausalLM.from_pretrained(own) for own in (second.settings.model, folder / "model"))
    moved = max((new - old).abs().max() for old, new in zip(base.parameters(), trained.parameters(), strict=True))
    print(f"The new α reused the profile. The exported model opens, and its weights moved by up to {moved:.1e}.")
    assert moved > 0
