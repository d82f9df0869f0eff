"""A step's time with a sampler and a learner of one thread each, when they take turns and when they overlap.

These are real runs of uniform G = 8. A verifier that goes by an answer's hash keeps nearly every group mixed.
"""

import os
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl
from common import GSM8K, Silent

from sgpo_core.commands.run import run_command
from sgpo_core.config.load import load_settings
from sgpo_core.stages.dag import Pipeline
from sgpo_core.stages.stage import make
from sgpo_core.store.store import Store

STEPS = 6
WORKLOADS = {
    "demo task, 8 prompts": [],
    "GSM8K, 2 prompts": [f"data.train={GSM8K}", "sampling.max_tokens=128", "train.batch_prompts=2"],
}
VERIFIER = """
from zlib import crc32

def passes(completion, gold):
    return completion.endswith(gold) or crc32(completion.encode()) % 2 == 0
"""


def mean_seconds(folder, settings):
    """Without the first step, which has nothing to overlap with, and the last, which has no next batch."""
    (folder / "verifier.py").write_text(VERIFIER)
    fixed = ["plan.strategy=grpo", "data.eval=[]", f"train.max_steps={STEPS}", "train.lr=1e-7"]
    fixed += ["resources.gpus=0", "resources.samplers=1", "reward.grade_cut_off=true"]
    settings = load_settings("demo", [*fixed, f"reward.verifier={folder / 'verifier.py'}:passes", *settings])
    result = run_command(Pipeline(settings, Store(folder / "store"), Silent(), make), "run")
    [phase] = [stage["path"] for stage in result["stages"] if stage["name"].startswith("train")]
    steps = pl.read_parquet(Path(phase, "steps.parquet"))
    # An overlapped step runs beside the sampling of the next one.
    return steps.with_columns(pl.col("seconds_sample").shift(-1))[1:-1].mean().row(0, named=True)


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    print("| work | staleness | sampling | update | sync | step | over the slower side |")
    for name, settings in WORKLOADS.items():
        for staleness in (0, 1):
            with TemporaryDirectory() as folder:
                mean = mean_seconds(Path(folder), [*settings, f"train.max_staleness={staleness}"])
            sides = mean["seconds_sample"], mean["seconds_update"]
            times = " | ".join(f"{seconds:.1f}" for seconds in (*sides, mean["seconds_sync"], mean["seconds"]))
            print(f"| {name} | {staleness} | {times} | {mean['seconds'] / max(sides) - 1:+.0%} |", flush=True)
