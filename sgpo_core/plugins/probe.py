"""Finds out what a user's module loads, by running it in a process of its own."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from sgpo_core.errors import InputError
from sgpo_core.lifetime import END_TREE, die_with_descendants
from sgpo_core.plugins.files import Stamp, stamp
from sgpo_core.plugins.modules import files_of, is_installed, is_source, run_module, users_files, with_their_imports

LOAD_SECONDS = 300
_PROGRAM = f"import json, sys, {__name__} as probe; probe.main(*json.loads(sys.argv[1]))"


class _Probed(NamedTuple):
    modules: list[str]
    stamps: dict[str, Stamp]
    """Also of the folders that were searched, where a new file may change what an import finds."""


_PROBED: dict[str, _Probed] = {}


def modules_of(file: str, root: str, module: str | None) -> list[str]:
    """A module that fails gives what it had loaded by then. Its error shows when it is loaded for use."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    key = json.dumps([file, root, module, str(Path.cwd()), environment])
    if (known := _PROBED.get(key)) and all(stamp(path) == own for path, own in known.stamps.items()):
        return known.modules
    command = [sys.executable, "-P", "-c", _PROGRAM, json.dumps([os.getpid(), time.time_ns(), file, root, module])]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, stdin=quiet, stdout=subprocess.PIPE, stderr=quiet, env=environment) as process:
        try:
            reply, _ = process.communicate(timeout=LOAD_SECONDS)
        except subprocess.TimeoutExpired:
            raise InputError(f"{file} was still loading after {LOAD_SECONDS} s") from None
        finally:
            process.send_signal(END_TREE)
    if not reply:
        raise InputError(f"loading {file} ended its process, with status {process.returncode}")
    modules, folders, has_loaded = json.loads(reply)
    if has_loaded:
        _PROBED[key] = _Probed(modules, {path: stamp(path) for path in (*modules, *folders)})
    return list(modules)


def main(parent: int, started: int, file: str, root: str, module: str | None) -> None:
    die_with_descendants(parent)
    reply = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    before, has_loaded, ran = set(sys.modules), False, list[object]()
    # A file that is run by its path, as runpy and importlib can, need not appear among the modules.
    sys.addaudithook(lambda event, values: ran.append(values[0]) if event == "exec" else None)
    with suppress(BaseException):
        run_module(file, root, module)
        has_loaded = True
    loaded = users_files(sys.modules.keys() - before).values()
    others = set(files_of(list(sys.modules)).values())
    paths = {Path(name).resolve() for name in {getattr(code, "co_filename", "") for code in list(ran)}}
    by_path = [own for own in paths - others if not is_installed(own)]
    files = with_their_imports([Path(file), *(own for own in (*loaded, *by_path) if is_source(own, started))])
    folders = [*map(os.path.abspath, sys.path), *(str(own.parent) for own in files)]
    print(json.dumps([sorted(map(str, files)), folders, has_loaded]), file=reply, flush=True)
    # Its threads and exit handlers are not waited for.
    os._exit(0)
