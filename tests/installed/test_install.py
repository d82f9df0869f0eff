"""Installs sgpo outside the checkout, as a user would. `make test-install` runs these; they need the package index."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import zipfile
from importlib.metadata import version
from pathlib import Path

import pytest

from support.runs import wait_until

ROOT = Path(__file__).parents[2]
LINKS = ["--find-links", os.environ["PIP_FIND_LINKS"]] if os.environ.get("PIP_FIND_LINKS") else []


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=1500, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def uv(*arguments):
    return call(Path(sys.executable).with_name("uv"), *arguments, *LINKS, cwd=ROOT)


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """The committed files alone."""
    folder = tmp_path_factory.mktemp("clone")
    call("git", "clone", ROOT, folder)
    return folder


def test_the_gpu_extra_resolves_to_a_current_vllm():
    pins = uv("pip", "compile", "pyproject.toml", "--extra", "gpu", "--python-platform", "x86_64-manylinux_2_35")
    assert tuple(map(int, re.search(r"^vllm==(\d+)\.(\d+)", pins, re.MULTILINE).groups())) >= (0, 35)
    assert re.search(r"^transformers==5\.", pins, re.MULTILINE)
    assert re.search(r"^deepspeed==", pins, re.MULTILINE)


def test_the_wheel_and_a_git_url_work_beside_the_users_own_packages(clone, recipe, tmp_path):
    uv("build", "--wheel", "--out-dir", tmp_path, clone)
    [wheel] = tmp_path.glob("*.whl")
    assert {name.split("/")[0] for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name} == {
        "sgpo",
        "sgpo_core",
    }
    binaries, work = tmp_path / "venv" / "bin", tmp_path / "work"
    uv("venv", "--python", sys.executable, tmp_path / "venv")
    # The newest of everything else. A newer torch would be a CUDA build of several GB; SGPO_TEST_TORCH asks for one.
    torch = os.environ.get("SGPO_TEST_TORCH", f"torch=={version('torch')}")
    uv("pip", "install", "--python", binaries / "python", wheel, torch)
    for name in ("flows", "tasks"):
        (work / name).mkdir(parents=True)
        (work / name / "__init__.py").write_text("raise RuntimeError('not ours')")
    env = os.environ | {"PREFECT_HOME": str(tmp_path / "prefect"), "DO_NOT_TRACK": "1"}
    result = json.loads(call(binaries / "sgpo", "run", recipe, "--json", cwd=work, env=env))
    assert Path(result["model"]).is_relative_to(work / "artifacts")
    assert Path(result["report"]).is_file()

    uv("pip", "install", "--python", binaries / "python", "--reinstall-package", "sgpo", f"sgpo @ git+{clone.as_uri()}")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    log, command = tmp_path / "serve.log", [binaries / "sgpo", "serve", "--port", str(port)]
    with log.open("w") as output, subprocess.Popen(command, cwd=work, env=env, stderr=output) as server:
        try:
            wait_until(lambda: "Serving" in log.read_text() or server.poll() is not None, "the server")
            env["PREFECT_API_URL"] = f"http://127.0.0.1:{port}/api"
            deploy = [binaries / "prefect", "deployment", "run", "sgpo/plan", "--watch", "--watch-interval", "1"]
            call(*deploy, "--param", f"recipe={recipe}", "--param", "alpha=0.3", cwd=work, env=env)
            assert len(list((work / "artifacts" / "plan").iterdir())) == 2

            shutil.copy(recipe, work / "my-recipe.toml")
            example = re.search(r"```python\n(.*?)```", (ROOT / "docs" / "python.md").read_text(), re.DOTALL)[1]
            assert "final" in call(binaries / "python", "-c", example, cwd=work, env=env)
        finally:
            server.send_signal(signal.SIGTERM)
