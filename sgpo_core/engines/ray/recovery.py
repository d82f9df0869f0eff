"""Replaces ranks that only sample, when one of them dies."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

from sgpo_core.engines.failures import RankDied
from sgpo_core.engines.ray.ranks import Call, Ranks
from sgpo_core.errors import SgpoError

T = TypeVar("T")

_MOST_REPLACEMENTS = 5


class Recovery:
    """All ranks of the side start anew, since they share a process group and may hold half of a transfer."""

    def __init__(self, ranks: Ranks, say: Callable[[str], None]) -> None:
        self._ranks, self._say, self._replacements = ranks, say, 0
        self._give_weights: Callable[[], object] = lambda: None
        self.lock = threading.RLock()
        """Held while the ranks, or their weights, are being changed."""

    def give_weights(self, give: Callable[[], object]) -> None:
        """Runs `give` now, and again on any replacement."""
        with self.lock:
            self._give_weights = give
            try:
                give()
            except RankDied as death:
                self._replace(death)

    def surviving(self, work: Callable[[], T]) -> T:
        """Starts `work` again after a replacement. It must hold the lock while it sends a call."""
        while True:
            try:
                return work()
            except RankDied as death:
                self._replace(death)

    def call(self, send: Callable[[], Call]) -> list[Any]:
        """The ranks' results."""

        def attempt() -> list[Any]:
            with self.lock:
                call = send()
            return self._ranks.results(call)

        return self.surviving(attempt)

    def _replace(self, death: RankDied) -> None:
        with self.lock:
            # Another thread may have met the same death first.
            while death.actors is self._ranks.actors:
                self._replacements += 1
                if self._replacements > _MOST_REPLACEMENTS:
                    self._ranks.failure.report(SgpoError(f"The samplers died {self._replacements} times. {death}"))
                self._ranks.failure.check()
                self._say(f"{str(death).partition('.')[0]}. The samplers start anew, and the run goes on.")
                try:
                    self._ranks.start()
                    self._give_weights()
                except RankDied as again:
                    death = again
            self._ranks.failure.check()
