"""Each release's stores, inputs and results, as record.py packed them."""

import json
import shutil
import tarfile
from dataclasses import dataclass
from pathlib import Path

import pytest
from releases.cases import RELEASES


@dataclass(frozen=True)
class Release:
    commit: str
    folder: Path
    """It holds the `inputs`, the `store` of all cases, and a store for each killed run."""
    record: dict

    def result(self, case):
        """Its paths are relative to the inputs."""
        return self.record["results"][case]


@pytest.fixture(scope="session")
def unpacked(once):
    def unpack(commit):
        def fill(folder):
            with tarfile.open(Path(__file__).with_name("stores") / f"{commit}.tar.xz") as archive:
                archive.extractall(folder, filter="data")

        folder = once(f"release-{commit}", fill)
        return Release(commit, folder, json.loads((folder / "record.json").read_text()))

    return unpack


@pytest.fixture(params=RELEASES)
def release(request, unpacked, monkeypatch):
    """The working folder is the one with its inputs."""
    monkeypatch.chdir((found := unpacked(request.param)).folder / "inputs")
    return found


@pytest.fixture
def old_store(release, tmp_path):
    return shutil.copytree(release.folder / "store", tmp_path / "store")
