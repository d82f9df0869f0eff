"""Where a stage tells what it does. Nothing here can change a result."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Protocol

from sgpo_core.cost.ledger import Cost
from sgpo_core.report.trackers import Trackers
from sgpo_core.store.records import Role

TRAINING = "training"
"""The progress of all phases together is told under this name, in hundredths."""


class Events(Protocol):
    def say(self, message: str) -> None: ...

    def progress(self, stage: str, done: int, total: int, note: str = "") -> None: ...


class Silent:
    def say(self, message: str) -> None: ...

    def progress(self, stage: str, done: int, total: int, note: str = "") -> None: ...


@dataclass(frozen=True)
class Log:
    role: Role
    events: Events
    trackers: Trackers = field(default_factory=Trackers)
    spent: dict[str, Cost] = field(default_factory=lambda: defaultdict(Cost))
    """What the run has computed itself, by part."""

    @property
    def name(self) -> str:
        return self.role.name

    def say(self, message: str) -> None:
        self.events.say(message)

    def progress(self, done: int, total: int, note: str = "") -> None:
        self.events.progress(self.name, done, total, note)

    def spend(self, cost: Cost) -> None:
        self.spent[self.role.part] += cost
