"""The GPU check, on a CPU."""

import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

from sgpo_core.modeling import attention

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
# All that sgpo declares, and that neither torch nor transformers brings.
ABSENT = ["vllm", "polars", "pydantic", "prefect", "deepspeed", "peft", "datasets", "pyarrow", "math_verify", "xxhash"]
ABSENT += ["accelerate", "psutil", "scipy", "matplotlib", "openpyxl", "starlette", "uvicorn", "sgpo"]


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return import_module


def test_every_part_runs_with_only_torch_and_transformers_and_no_network():
    code = f"""
import socket, sys
sys.modules.update(dict.fromkeys({ABSENT}))
socket.socket.connect = socket.getaddrinfo = lambda *arguments, **options: sys.exit("It used the network.")
import gpu_check, gpu_check_parts
assert set(gpu_check.PARTS) == set(gpu_check_parts.PARTS)
# Too few to learn anything, which the part must notice.
gpu_check_parts.LEARNING_STEPS = 2
for part in gpu_check.PARTS:
    try:
        gpu_check_parts.main(part, "tiny", "cpu", "1")
    except SystemExit as fault:
        print("FAULT", part, fault)
"""
    shown = subprocess.run([sys.executable, "-c", code], cwd=BENCHMARKS, check=True, stdout=subprocess.PIPE, text=True)
    faults = [line for line in shown.stdout.splitlines() if line.startswith("FAULT")]
    assert faults == ["FAULT learning The reward did not rise."]
    assert shown.stdout.count("tokens/s") == shown.stdout.count("of peak") == 4


def test_it_notices_attention_that_ignores_a_window(load, monkeypatch):
    whole = attention._window_mask
    monkeypatch.setattr(attention, "_window_mask", lambda length, window, device: whole(length, length, device))
    with pytest.raises(SystemExit, match="disagrees"):
        load("gpu_check_parts").main("update", "tiny", "cpu", "0")


def test_it_goes_on_after_a_part_that_fails_or_crashes(load, monkeypatch, tmp_path, capfd):
    check, script = load("gpu_check"), tmp_path / "parts.py"
    faults = "{'update': lambda: os.kill(os.getpid(), 9), 'learning': lambda: 1 / 0}"
    script.write_text(f"import os, sys\n{faults}.get(sys.argv[1], print)()")
    monkeypatch.setattr(check, "PART_SCRIPT", script)
    assert check.main([]) == "Failed: update, learning."
    assert capfd.readouterr().out.count("passed") == 6


def test_a_part_that_hangs_is_stopped_at_the_time_limit(load, monkeypatch, tmp_path, capfd):
    check, script = load("gpu_check"), tmp_path / "parts.py"
    script.write_text("import threading\nthreading.Event().wait()")
    monkeypatch.setattr(check, "PART_SCRIPT", script)
    monkeypatch.setattr(check, "TOTAL_SECONDS", 0.5)
    assert check.main(["--only", "update", "learning"]) == "Failed: update, learning."
    assert "no time was left" in capfd.readouterr().out
