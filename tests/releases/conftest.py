"""Each released commit is installed from the git history, and makes its runs once for all of these tests.

SGPO_RELEASE_CACHE may name a folder that keeps those runs for later test runs on the same machine.
"""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path

import pytest
from filelock import FileLock
from releases.cases import CASES, COMPARED, EVERY_STEP, KILLED, save_inputs

RELEASES = ["d0ce4de"]
"""Each has a folder here, with the script that drives it, and entries in differences.py."""

HERE = Path(__file__).parent


@dataclass(frozen=True)
class Release:
    commit: str
    folder: Path
    """It holds the release's `source`, the `inputs`, the `store` of all cases, and a store for each killed run."""
    record: dict
    """What its script wrote."""


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=1800, **options)
    assert done.returncode == 0, done.stdout + done.stderr


def install(commit, folder):
    """Into an environment that borrows every other package from this one, so it needs no network."""
    source, python, uv = folder / "source", folder / "venv/bin/python", Path(sys.executable).with_name("uv")
    source.mkdir(parents=True)
    call("git", "archive", "--output", folder / "source.tar", commit, cwd=HERE.parents[1])
    call("tar", "-xf", folder / "source.tar", "-C", source)
    call(uv, "venv", "--python", sys.executable, folder / "venv")
    # The .pth files in these folders are not read, so today's editable install stays out of sight.
    [packages] = folder.glob("venv/lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(path for path in sys.path if path.endswith("site-packages")))
    call(uv, "pip", "install", "--python", python, "--no-deps", "--no-build-isolation", "--no-index", "-n", source)
    return python


def make_record(commit, folder):
    python = install(commit, folder)
    save_inputs(folder / "inputs", folder / "source/tests/pipeline/stores/format-1.tar.xz")
    job = {"cases": {name: asdict(case) for name, case in CASES.items()}, "compared": COMPARED, "killed": KILLED}
    (folder / "job.json").write_text(json.dumps(job | {"every_step": EVERY_STEP}))
    call(python, "-I", HERE / commit / "drive.py", folder / "job.json", cwd=folder / "inputs")


def cached_record(commit, cache):
    sources = [HERE / "conftest.py", HERE / "cases.py", HERE / commit / "drive.py"]
    libraries = [version(name) for name in ("torch", "transformers", "peft", "polars", "numpy", "math-verify")]
    digest = hashlib.sha256(repr([[file.read_text() for file in sources], libraries]).encode()).hexdigest()
    folder = cache / f"sgpo-release-{commit}-{digest[:12]}"
    with FileLock(f"{folder}.lock"):
        if not (folder / "record.json").exists():
            shutil.rmtree(folder, ignore_errors=True)
            make_record(commit, folder)
    return folder


@pytest.fixture(scope="session", params=RELEASES)
def _release(request, once):
    commit = request.param
    if subprocess.run(["git", "cat-file", "-e", commit], cwd=HERE, capture_output=True).returncode:
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop(f"The release {commit} is not in this checkout. Use a git clone, and `git fetch --unshallow` in it.")
    cache = os.environ.get("SGPO_RELEASE_CACHE") or once("releases", Path.mkdir)
    folder = cached_record(commit, Path(cache).resolve())
    record = json.loads((folder / "record.json").read_text())
    assert record["imported"]
    assert [file for file in record["imported"] if not Path(file).is_relative_to(folder / "venv")] == []
    return Release(commit, folder, record)


@pytest.fixture
def release(_release, monkeypatch):
    """A release that has run every case. The working folder is the one with the cases' inputs."""
    monkeypatch.chdir(_release.folder / "inputs")
    return _release
