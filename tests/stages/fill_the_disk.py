"""Runs the tiny recipe on the small file system at `disk`, filling it at awkward moments."""

import json
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from sgpo_core.errors import SgpoError
from sgpo_core.store import upkeep
from sgpo_core.store.store import Store
from support.runs import Heard, run

STORE, BALLAST = Path("disk/store"), Path("disk/ballast")


class FillsTheDisk(Heard):
    def __init__(self, during, spare):
        super().__init__()
        self.during, self.spare = during, spare

    def progress(self, stage, done, total, note=""):
        if stage == self.during and not BALLAST.exists():
            with suppress(OSError):
                BALLAST.write_bytes(bytes(2**24))
            with BALLAST.open("r+b") as file:
                file.truncate(BALLAST.stat().st_size - self.spare)


def attempt(events):
    try:
        run(sys.argv[1], STORE, events=events)
        outcome = ["done", ""]
    except SgpoError as error:
        outcome = [type(error).__name__, str(error)]
    print(json.dumps([*outcome, not any(fault for _, fault in upkeep.damage(Store(STORE)))]), flush=True)
    with suppress(OSError):
        BALLAST.unlink()


attempt(FillsTheDisk("profile-samples", spare=0))
attempt(FillsTheDisk("train-epoch1-g4", spare=100_000))
attempt(Heard())
subprocess.run(["mount", "-o", "remount,ro", "disk"], check=True)
attempt(Heard())
