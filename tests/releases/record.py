"""Has a release make its cases, and packs what it stored: `python tests/releases/record.py COMMIT`.

It runs once for each release. The archives are never made again, since they stand for what users have on their disks.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from dataclasses import asdict
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))

from releases.cases import EVERY_STEP, KILLED, RELEASES, arithmetic, save_inputs  # noqa: E402


def call(*command, **options):
    subprocess.run(list(map(str, command)), check=True, **options)


def install(commit, folder):
    """Into an environment that borrows every other package from this one, so it needs no network."""
    source, python, uv = folder / "source", folder / "venv/bin/python", Path(sys.executable).with_name("uv")
    source.mkdir()
    call("git", "archive", "--output", folder / "source.tar", commit, cwd=HERE.parents[1])
    call("tar", "-xf", folder / "source.tar", "-C", source)
    call(uv, "venv", "--python", sys.executable, folder / "venv")
    # The .pth files in these folders are not read, so today's editable install stays out of sight.
    [packages] = folder.glob("venv/lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(path for path in sys.path if path.endswith("site-packages")))
    call(uv, "pip", "install", "--python", python, "--no-deps", "--no-build-isolation", "--no-index", "-n", source)
    return python


def record(commit, folder):
    python = install(commit, folder)
    save_inputs(folder / "inputs", next(folder.glob("source/tests/*/stores/format-1.tar.xz")))
    cases = {name: asdict(case) for name, case in RELEASES[commit].items()}
    (folder / "job.json").write_text(json.dumps({"cases": cases, "killed": KILLED, "every_step": EVERY_STEP}))
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    call(python, "-I", HERE / "drive.py", commit, folder / "job.json", cwd=folder / "inputs", env=environment)
    (folder / "arithmetic.txt").write_text(arithmetic())
    shutil.copy(folder / "source/docs/python.md", folder)
    with tarfile.open(HERE / "stores" / f"{commit}.tar.xz", "x:xz") as archive:
        for name in ("record.json", "arithmetic.txt", "python.md", "inputs", "store", *KILLED):
            archive.add(folder / name, name)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        record(sys.argv[1], Path(scratch).resolve())
