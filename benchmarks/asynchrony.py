"""A step's time with a sampler and a learner of one thread each, when they take turns and when they overlap.

These are runs of the demo task at G = 8. A verifier that goes by an answer's hash keeps nearly every group mixed.
"""

import os
from pathlib import Path
from tempfile import TemporaryDirectory

from common import HASH_VERIFIER, quietly, steps_of

from sgpo_core.commands.run import run
from sgpo_core.config.load import load_settings

MEASURED_STEPS = 5
SCHEDULES = {"lock-step": (0, False), "overlapped, 1": (1, False), "continuous, 2": (2, True)}


def mean_seconds(folder, staleness, continuous):
    """Without the first steps, which fill the queue, and the last, which have no next batch."""
    (folder / "verifier.py").write_text(HASH_VERIFIER)
    fixed = [
        "plan.strategy=grpo",
        "data.eval=[]",
        f"train.max_steps={MEASURED_STEPS + 2 * staleness + 1}",
        "train.lr=1e-7",
    ]
    fixed += [f"train.max_staleness={staleness}", f"train.continuous={str(continuous).lower()}"]
    fixed += ["resources.gpus=0", "resources.samplers=1", "reward.grade_cut_off=true"]
    settings = load_settings("demo", [*fixed, f"reward.verifier={folder / 'verifier.py'}:passes"])
    steps = steps_of(run(quietly(folder / "store"), settings))
    return steps.slice(staleness + 1, MEASURED_STEPS).mean().row(0, named=True)


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    print("| schedule | sampling | update | sync | step | over the slower side |")
    for schedule, own in SCHEDULES.items():
        with TemporaryDirectory() as folder:
            mean = mean_seconds(Path(folder), *own)
        sides = mean["seconds_sample"], mean["seconds_update"]
        times = " | ".join(f"{seconds:.1f}" for seconds in (*sides, mean["seconds_sync"], mean["seconds"]))
        print(f"| {schedule} | {times} | {mean['seconds'] / max(sides) - 1:+.0%} |", flush=True)
