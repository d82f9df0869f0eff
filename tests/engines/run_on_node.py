"""Runs a recipe, says what it hears, and takes a node for lost after a short silence."""

import signal
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from sgpo_core.engines.ray import network
from sgpo_core.errors import SgpoError
from support.runs import Heard, run


class Printed(Heard):
    def say(self, message):
        print(message, file=sys.stderr, flush=True)

    def progress(self, stage, done, total, note=""):
        self.say(note)


network._SILENCE_SECONDS = 3
signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
try:
    run(Path(sys.argv[1]), Path(sys.argv[2]), *sys.argv[3:], events=Printed())
except SgpoError as error:
    sys.exit(str(error))
