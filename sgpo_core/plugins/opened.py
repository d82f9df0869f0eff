"""Notices the data files that a user's function reads."""

import os
import sys
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any

from sgpo_core.plugins.modules import is_installed, is_source

_NOT_DATA = ("/proc", "/sys", "/dev", "/etc", "/usr", "~/.cache", "~/.config")
_CODE = (".py", ".pyc")


class OpenedFiles:
    """It hears of those that Python itself opens, for the rest of the process's life."""

    def __init__(self, known: Collection[str]) -> None:
        self._started, self._heard = time.time_ns(), set[str]()
        self._told = {Path(own).resolve() for own in known}
        sys.addaudithook(self._hear)

    def new(self) -> list[str]:
        heard, self._heard = self._heard, set()
        files = {Path(own).resolve() for own in heard if "\0" not in own} - self._told
        self._told |= files
        return sorted(str(file) for file in files if self._is_data(file))

    def _hear(self, event: str, values: tuple[Any, ...]) -> None:
        is_read = event == "sqlite3.connect" or (event == "open" and values[2] & os.O_ACCMODE != os.O_WRONLY)
        if is_read and isinstance(values[0], str | bytes | os.PathLike):
            self._heard.add(os.fsdecode(values[0]))

    def _is_data(self, file: Path) -> bool:
        is_packaged = is_installed(file) or file.parent.suffix in (".egg-info", ".dist-info")
        is_the_systems = any(file.is_relative_to(Path(own).expanduser()) for own in _NOT_DATA)
        return not (is_packaged or is_the_systems or file.suffix in _CODE) and is_source(file, self._started)
