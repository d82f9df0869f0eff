"""Memory does not grow with the samples' text."""

import subprocess
import sys
from pathlib import Path

import pytest

from sgpo_core.rl.trajectory import Trajectory
from sgpo_core.rollout.sampler import Rollout
from sgpo_core.stages.samples import SamplesStage
from support.runs import run

# Half a gigabyte in the larger run.
TEXT = "x" * 40_000
# Linux hands a parent's `ru_maxrss` down to its child, but not this figure.
PEAK_OF_A_RUN = """
import re, sys
from pathlib import Path
from support.runs import made, run
recipe, store, samples = sys.argv[1:]
assert "profile-table" in made(run(recipe, Path(store), samples, "reward.extract=boxed", command="profile"))
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def long_answers(stage, jobs, grading, workers):
    for job in jobs:
        for index in range(stage.sampling.samples):
            turn = Rollout(0, index, [1], [0.0], False, [0])
            yield job, Trajectory(job.problem, index).with_turn(turn, f"{index}{TEXT}")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_ten_times_the_samples_are_graded_in_about_the_same_memory(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(SamplesStage, "_roll_out", long_answers)
    peaks = []
    for samples in ("profile.samples=16", "profile.samples=160"):
        run(recipe, tmp_path, samples, command="profile")
        command = [sys.executable, "-c", PEAK_OF_A_RUN, recipe, tmp_path, samples]
        peaks.append(int(subprocess.check_output(command, cwd=Path(__file__).parents[1])))
    assert peaks[1] < 1.5 * peaks[0], peaks
