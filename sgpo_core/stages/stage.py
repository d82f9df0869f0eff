"""A stage is a frozen value that makes one artifact. Its fields are all that it reads, and its key is their hash."""

from abc import ABC
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from pathlib import Path
from time import perf_counter
from typing import Any, ClassVar

from sgpo_core.errors import SgpoError
from sgpo_core.stages.keys import Unkeyed, describe, within
from sgpo_core.stages.log import Log
from sgpo_core.stages.made import Made
from sgpo_core.stages.shelf import Shelf
from sgpo_core.stages.workers import Workers
from sgpo_core.store.artifact import Artifact, Manifest
from sgpo_core.store.digests import digest
from sgpo_core.store.records import Role

Facts = dict[str, Any]

FAILURES = "failures"
"""The fact that counts what failed in a way that may pass. An artifact with any is not complete."""


@dataclass(frozen=True, eq=False)
class Stage(ABC):
    kind: ClassVar[str]
    version: ClassVar[int] = 2
    """Raise it when the same fields must give another result."""
    is_cheap: ClassVar[bool] = True
    """Then any command may make it on its way."""

    _: KW_ONLY
    redone: int = 0
    """How often `--redo` asked for it, so that the runs which used an earlier artifact keep theirs."""
    incomplete: Unkeyed[Artifact | None] = None
    """Its own earlier artifact, of which only the failures are tried again."""

    def build(self, folder: Path, workers: Workers, log: Log) -> Facts:
        """Writes the artifact's files, and returns its facts. A stage that stores as it goes has a `store` instead."""
        return {}

    def notes(self, artifact: Artifact, name: str) -> Iterator[str]:
        """What the user should hear of the result, whether it was cached or not."""
        return iter(())

    @cached_property
    def described(self) -> dict[str, Any]:
        return dict(describe(self))

    @cached_property
    def key(self) -> str:
        return digest([self.kind, self.version, self.described])

    @property
    def family(self) -> str:
        """The key under which it is locked and redone. Stages that share their pieces have the same."""
        return self.key

    @property
    def expected_key(self) -> str:
        """Of the artifact that it would make."""
        return self.key

    @property
    def parents(self) -> list[Made]:
        return list({own.role.name: own for own in within(self) if isinstance(own, Made)}.values())

    def manifest(self, name: str, **own: Any) -> Manifest:
        # Digests mean nothing to a reader, who only wants to know that they changed.
        inputs = {field: value for field, value in self.described.items() if _is_digest(value)}
        settings = {field: value for field, value in self.described.items() if field not in inputs}
        parents = [parent.found.name for parent in self.parents if parent.found]
        described = {"kind": self.kind, "key": self.key, "settings": settings, "inputs": inputs, "parents": parents}
        return Manifest(stage=name, **described | own)

    def find(self, shelf: Shelf) -> Artifact | None:
        return shelf.find(self.kind, shelf.revision(self.kind, self.key))

    def is_at_hand(self, shelf: Shelf) -> bool:
        return self.is_cheap

    def lacking(self, shelf: Shelf, workers: Workers) -> list[tuple["Stage", Role]]:
        """The earlier stages that must run again first, since a state that it needs was evicted."""
        return []

    def needs_devices(self, shelf: Shelf) -> bool:
        return False

    def make(self, shelf: Shelf, workers: Workers, log: Log) -> tuple[Artifact, bool]:
        """Once among all the runs that share the store. It also returns whether nothing new was stored."""
        if self.needs_devices(shelf):
            workers.reserve()
        with shelf.locked(f"{self.kind}-{self.family}", log.name) as lock:
            if (found := self.find(shelf)) and found != self.incomplete:
                return found, True
            artifact = self.store(shelf, workers, log, lock)
            return artifact, artifact == self.incomplete

    def store(self, shelf: Shelf, workers: Workers, log: Log, lock: ExitStack) -> Artifact:
        started, draft = perf_counter(), shelf.draft()
        return self.publish(shelf, draft, self.build(draft, workers, log), log.name, perf_counter() - started)

    def publish(self, shelf: Shelf, draft: Path, facts: Facts, name: str, seconds: float) -> Artifact:
        if changed := [field for field, value in replace(self).described.items() if value != self.described[field]]:
            raise SgpoError(f"The {changed[0]} of {name} changed while it was read. Run the same command again.")
        if self.incomplete and facts[FAILURES] >= self.incomplete.facts[FAILURES]:
            return self.incomplete
        key = max(shelf.store.keys(self.kind, self.key), default=self.key)
        if shelf.store.find(self.kind, key):
            key = f"{self.key}-{int(key.partition('-')[2] or 0) + 1:08}"
        return shelf.publish(draft, self.manifest(name, key=key, facts=facts, seconds=seconds))


def _is_digest(value: Any) -> bool:
    return isinstance(value, str) and len(value) >= 24 and not value.strip("0123456789abcdef-")
