"""What the benchmarks share: the model, the prompts, and measuring in a fresh process."""

import json
import os
import resource
import subprocess
import sys
from pathlib import Path
from time import perf_counter

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GSM8K = Path(os.environ.get("GSM8K", Path(__file__).parents[2] / "shared/data/problems/gsm8k_test.jsonl"))
HASH_VERIFIER = """
from zlib import crc32

def passes(completion, gold):
    return completion.endswith(gold) or crc32(completion.encode()) % 2 == 0
"""


def quietly(store):
    """A session on this store, for running commands without Prefect."""
    from sgpo_core.commands.session import Session
    from sgpo_core.stages.log import Silent
    from sgpo_core.store.migrations import open_store

    return Session(open_store(store), Silent())


def model_folder():
    from sgpo_core.stages.model_source import find_model

    return find_model(MODEL).with_weights()


def workload(name, count):
    """Chats, their gold answers and the answer limit, for "demo" or "gsm8k"."""
    if name == "demo":
        from sgpo_core.problems.sources.builtin import generate

        rows = generate("builtin:arithmetic", 0)[:count]
        system = {"role": "system", "content": "Answer briefly."}
        return [[system, {"role": "user", "content": row["problem"]}] for row in rows], [r["answer"] for r in rows], 16
    rows = [json.loads(line) for line in GSM8K.read_text().splitlines()[:count]]
    golds = [row["answer"].rpartition("#### ")[2] for row in rows]
    return [[{"role": "user", "content": row["question"]}] for row in rows], golds, 128


def token_ids(tokenizer, chats):
    return [tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False) for chat in chats]


def steps_of(result):
    """The step log of a run with one phase."""
    import polars as pl

    [phase] = [stage["path"] for stage in result["stages"] if stage["name"].startswith("train")]
    return pl.read_parquet(Path(phase, "steps.parquet"))


def peak_gb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def matmul_flops_per_second(size=4096):
    """The best of three large float32 products in torch's default library, and three in the one that sgpo uses."""
    import torch

    from sgpo_core.modeling.cpu import product

    matrix, seconds = torch.randn(size, size), []
    for multiply in (torch.mm, product) * 3:
        started = perf_counter()
        multiply(matrix, matrix)
        seconds.append(perf_counter() - started)
    return 2 * size**3 / min(seconds)


def report(**figures):
    print("FIGURES", json.dumps(figures), flush=True)


def measure(script, *arguments, python=sys.executable):
    """Runs a script in a process of its own, so that peak memory is its own, and returns what it reported."""
    done = subprocess.run([python, script, *map(str, arguments)], capture_output=True, text=True)
    lines = [line for line in done.stdout.splitlines() if line.startswith("FIGURES ")]
    if done.returncode or not lines:
        raise RuntimeError(f"{script} {arguments} ended with {done.returncode}:\n{done.stderr[-3000:]}")
    return json.loads(lines[-1].removeprefix("FIGURES "))
