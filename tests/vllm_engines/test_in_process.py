"""Starts the suites that drive `VllmSampler` directly. Each also runs alone, as `pytest FOLDER`."""

import pytest
from vllm_engines.in_process import run_suite


@pytest.mark.parametrize(("path", "ranks"), [("cpu_build", 1), ("makers_wheel", 1), ("makers_wheel/test_engine.py", 2)])
def test_suite(path, ranks, tmp_path):
    run_suite(path, ranks, tmp_path)
