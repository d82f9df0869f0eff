"""Gives each stage's result: from the store if it is there, and otherwise by making it."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from time import perf_counter

from sgpo_core.cost.ledger import Cost
from sgpo_core.report.trackers import Trackers
from sgpo_core.stages.log import Events, Log
from sgpo_core.stages.made import Made, NotMadeYet
from sgpo_core.stages.shelf import Shelf
from sgpo_core.stages.stage import FAILURES, Stage
from sgpo_core.stages.weights import Weights
from sgpo_core.stages.workers import Workers
from sgpo_core.store.artifact import Artifact
from sgpo_core.store.records import Part, Role
from sgpo_core.store.upkeep import differences

Runner = Callable[[Stage, Role, Callable[[], Made]], Made]
"""Calls the function that finds or makes a stage, perhaps within a Prefect task."""


def directly(stage: Stage, role: Role, make: Callable[[], Made]) -> Made:
    return make()


class NotCached(Exception):
    """A command for one stage needs another, which it may not make."""

    def __init__(self, missing: Made) -> None:
        self.missing = missing


@dataclass
class Cache:
    shelf: Shelf
    workers: Workers
    events: Events
    runner: Runner = directly
    only: Part | None = None
    """It makes no dear stage but those of this part."""
    redo: str | None = None
    """The part, or the stage's name, that is made again with all that follows from it."""
    trackers: Trackers = field(default_factory=Trackers)
    made: dict[str, Made] = field(default_factory=dict)
    """By the stages' names, in the order in which they were first asked for."""
    spent: dict[str, Cost] = field(default_factory=lambda: defaultdict(Cost))
    _redone: set[str] = field(default_factory=set)

    def get(self, stage: Stage, role: Role) -> Made:
        """A dry run makes nothing, and gets a result that may be empty."""
        if role.name not in self.made:
            self._run(self._as_redone(stage, role), role)
        return self.made[role.name]

    def on_the_way(self, stage: Stage, role: Role) -> Made:
        """Within another stage, so it is neither a task nor a part of the run's record."""
        return self.look_up(stage, role) if self.shelf.is_dry else self._make(stage, role)

    def look_up(self, stage: Stage, role: Role) -> Made:
        try:
            if not (found := stage.find(self.shelf)):
                why = differences(self.shelf.store, stage.manifest(role.name))
                return Made(role, stage.kind, stage.expected_key, None, cached=False, why=tuple(why))
        except NotMadeYet:
            return Made(role, stage.kind, None, None, cached=False)
        why = [f"{found.facts[FAILURES]} failures are tried again"] if self._retries(found, role) else []
        return Made(role, stage.kind, found.key, found, cached=not why, why=tuple(why))

    def restore(self, weights: Weights) -> None:
        """Trains them again if they were evicted."""
        for stage, role in weights.lacking(self.shelf):
            self._run(self._as_redone(stage, role), role)

    def _run(self, stage: Stage, role: Role) -> None:
        if self.shelf.is_dry:
            self.made[role.name] = self.look_up(stage, role)
            return
        may_make = self._covers(role) or stage.is_at_hand(self.shelf)
        if not may_make and not (looked := self.look_up(stage, role)).found:
            raise NotCached(looked)
        pending = [(stage, role)]
        while not self._found(*pending[-1]) and (lacking := pending[-1][0].lacking(self.shelf, self.workers)):
            earlier, its = lacking[0]
            self.events.say(f"{its.name} runs again, since its state was evicted and {role.name} needs it.")
            pending.append((self._as_redone(earlier, its), its))
        if len(pending) > 1:
            for earlier, its in reversed(pending):
                self._run(earlier, its)
            return
        self.shelf.lease.note(role, f"{stage.kind}/{stage.key}")
        self.made[role.name] = made = self.runner(stage, role, lambda: self._make(stage, role))
        self.shelf.lease.note(role, made.artifact.name)
        for note in stage.notes(made.artifact, role.name):
            self.events.say(note)

    def _make(self, stage: Stage, role: Role) -> Made:
        started, cached = perf_counter(), True
        if not (found := stage.find(self.shelf)) or self._retries(found, role):
            stage = replace(stage, incomplete=found) if found else stage
            found, cached = stage.make(self.shelf, self.workers, Log(role, self.events, self.trackers, self.spent))
        return Made(role, stage.kind, found.key, found, cached, perf_counter() - started)

    def _found(self, stage: Stage, role: Role) -> bool:
        return bool((found := stage.find(self.shelf)) and not self._retries(found, role))

    def _covers(self, role: Role) -> bool:
        return self.only in (None, role.part, role.also_by)

    def _retries(self, found: Artifact, role: Role) -> bool:
        if not (found.facts.get(FAILURES) and self._covers(role)):
            return False
        if role.step and role.policy == "step" and found.manifest.kind == "samples":
            return False  # Those weights are gone.
        return found.name not in self.shelf.pinned

    def _as_redone(self, stage: Stage, role: Role) -> Stage:
        """A step is scored only as training passes it, so its samples are redone with that training."""
        if role.policy == "step":
            return stage
        try:
            family, store = stage.family, self.shelf.store
        except NotMadeYet:
            return stage
        follows = any(parent.role.name in self._redone for parent in stage.parents)
        if role.name not in self._redone and (follows or self.redo in (role.part, role.name)):
            if not self.shelf.is_dry and (asked := self.shelf.lease.redo):
                store.redo(family, asked[1])
            self._redone.add(role.name)
        times = store.redone(family) + (self.shelf.is_dry and role.name in self._redone)
        return replace(stage, redone=times) if times else stage
