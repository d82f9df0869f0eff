"""Under a fixed seed, today's code takes the steps that the last release took, and ends on its weights."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from releases.cases import RELEASES, arithmetic
from safetensors.numpy import load_file

from support.runs import all_steps, final_weights, run, scores

*_, (LAST, CASES) = RELEASES.items()
GONE = ("adaptive", "frugal")
"""The one is removed, and the other no longer starts on a profile."""
COLUMNS = ("stage", "step", "prompts", "rollouts", "tokens", "reward", "loss", "grad_norm", "lr", "flops_executed")


def tensors(folder):
    return {name: own for file in Path(folder).glob("*.safetensors") for name, own in load_file(file).items()}


@pytest.mark.parametrize("case", [name for name, own in CASES.items() if own.command != "compare" and name not in GONE])
def test_a_run_ends_where_it_ended(unpacked, once, monkeypatch, case):
    release, own, store = unpacked(LAST), CASES[case], once("beside-the-release", Path.mkdir)
    monkeypatch.chdir(release.folder / "inputs")
    # Reports are not compared, and take longer than all the rest.
    monkeypatch.setattr("sgpo_core.commands.run.write_report", lambda *_: None)
    command = "run" if own.command == "train" else own.command
    # Drafts round otherwise, and their rejected tokens count as executed.
    as_then = "plan.strategy=sgpo", "resources.draft_tokens=0"
    then, now = release.result(case), run("tiny.toml", store, *as_then, *own.settings, command=command)
    # When episodes reach the sampler decides which of them share a prompt's pass.
    columns = COLUMNS[:-1] if case == "episodes" else COLUMNS
    steps = [all_steps(each).select(columns).cast({pl.Null: pl.Float64}) for each in (then, now)]
    if (release.folder / "arithmetic.txt").read_text() == arithmetic():
        assert_frame_equal(*steps, check_exact=True)
        assert final_weights(now) == final_weights(then)
    else:
        # Another processor rounds otherwise, which Adam enlarges where a gradient is near zero.
        assert_frame_equal(*steps, rel_tol=1e-3, abs_tol=1e-5)
        start, old, new = (tensors(each) for each in ("model", then["model"], now["model"]))
        apart, moved = (
            np.linalg.norm([np.linalg.norm(old[name] - other[name]) for name in old]) for other in (new, start)
        )
        assert apart <= 0.02 * moved
    assert "scores" not in then or scores(now) == scores(then)
    assert now.get("histogram") == then.get("histogram")
