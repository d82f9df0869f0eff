"""The wall time of whole commands: the demo in an empty store, the same again, `--help`, and a large plan."""

import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter

import numpy as np
import polars as pl
from common import model_folder

from sgpo_core.config.plan import PlanSettings
from sgpo_core.curriculum.plan import sgpo_plan


def timed(label, *arguments, show=False):
    started = perf_counter()
    done = subprocess.run(
        [Path(sys.executable).with_name("sgpo"), *arguments], capture_output=True, text=True, check=True
    )
    print(f"{done.stdout if show else ''}{label}: {perf_counter() - started:.2f} s", flush=True)


if __name__ == "__main__":
    model_folder()
    with tempfile.TemporaryDirectory() as scratch:
        # A new folder that is named keeps the demo's store.
        store = sys.argv[1] if len(sys.argv) > 1 else scratch
        timed("sgpo --help", "--help")
        rng = np.random.default_rng(0)
        ids = [f"{number:016x}" for number in rng.integers(2**63, size=10**6)]
        table = pl.DataFrame({"problem_id": ids, "successes": rng.integers(9, size=10**6), "samples": 8})
        table.write_parquet(f"{scratch}/table.parquet")
        begun, paper = perf_counter(), ("--set", "plan.strategy=sgpo")
        sgpo_plan(table, PlanSettings(), 0).summary()
        print(f"planning 1,000,000 problems: {perf_counter() - begun:.2f} s")
        timed(
            "the same as a whole command",
            "plan",
            *paper,
            "--table",
            f"{scratch}/table.parquet",
            "--store",
            scratch,
        )
        timed("the demo", "run", "quickstart", "--store", store, show=True)
        timed("the demo, cached", "run", "quickstart", "--store", store)
