"""A stage makes one artifact, named by a hash of what it reads."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any, ClassVar

from sgpo_core.cost.ledger import Cost
from sgpo_core.store.artifact import Artifact, Manifest
from sgpo_core.store.digests import digest
from sgpo_core.store.upkeep import differences

if TYPE_CHECKING:
    from sgpo_core.pipeline.run import Run


class NotMadeYet(Exception):
    """A dry run asked for the content of an artifact that does not exist."""


@dataclass(eq=False)
class Outcome:
    stage: "Stage"
    key: str | None
    found: Artifact | None
    cached: bool
    seconds: float = 0.0
    why: list[str] = field(default_factory=list)
    """What changed since the stage last ran, when a dry run misses the cache."""

    @property
    def artifact(self) -> Artifact:
        if self.found is None:
            raise NotMadeYet
        return self.found

    @property
    def facts(self) -> dict[str, Any]:
        return self.artifact.facts

    def row(self) -> dict[str, Any]:
        path = str(self.found.path) if self.found else None
        row = {"name": self.stage.name, "key": self.key, "cached": self.cached, "path": path, "seconds": self.seconds}
        return row | ({"why": self.why} if self.why else {})


class Stage(ABC):
    kind: ClassVar[str]
    version: ClassVar[int] = 1
    """Raise it when the same settings and inputs must give another result."""
    needs_model = False

    def __init__(self, run: "Run", name: str, after: Sequence[Outcome] = ()) -> None:
        self.run, self.name, self.after = run, name, list(after)

    @property
    def command(self) -> str:
        """The `sgpo` command that makes it."""
        return self.name.partition("-")[0]

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """The settings that it reads, and no others."""

    @abstractmethod
    def inputs(self) -> dict[str, Any]:
        """Digests of what it reads."""

    @abstractmethod
    def build(self, folder: Path) -> dict[str, Any]:
        """Writes the artifact's files, and returns its facts."""

    @cached_property
    def manifest(self) -> Manifest:
        settings, inputs = self.settings(), self.inputs()
        key = digest([self.kind, self.version, settings, inputs])
        parents = [outcome.found.name for outcome in self.after if outcome.found]
        return Manifest(kind=self.kind, key=key, stage=self.name, settings=settings, inputs=inputs, parents=parents)

    @property
    def key(self) -> str:
        return self.manifest.key

    def find(self) -> Artifact | None:
        return self.run.find(self.kind, self.key)

    def lock_name(self) -> str:
        return f"{self.kind}-{self.key}"

    def prepare(self) -> None:  # noqa: B027
        """Runs after a cache miss, before any lock is taken."""

    def make(self) -> Outcome:
        """Finds the artifact, or else builds it, once among all the runs that share the store."""
        started = perf_counter()
        artifact, cached = self.find(), True
        if artifact is None:
            if self.needs_model:
                # Devices come before locks, or two runs could each hold what the other waits for.
                self.run.workers.reserve()
            self.prepare()
            with ExitStack() as self.held:
                self.held.callback(self.run.store.acquire(self.lock_name(), self.name).release)
                if (artifact := self.find()) is None:
                    artifact, cached = self.publish(), False
        return Outcome(self, self.key, artifact, cached, perf_counter() - started)

    def publish(self) -> Artifact:
        """Builds it and puts it into the store, under the lock in `held`."""
        started, draft = perf_counter(), self.run.lease.draft()
        facts = self.build(draft)
        manifest = self.manifest.model_copy(update={"facts": facts, "seconds": perf_counter() - started})
        return self.run.store.publish(draft, manifest)


def look_up(stage: Stage) -> Outcome:
    """Builds nothing."""
    try:
        found = stage.find()
    except NotMadeYet:
        return Outcome(stage, None, None, cached=False)
    why = [] if found else differences(stage.run.store, stage.manifest)
    return Outcome(stage, stage.key, found, cached=found is not None, why=why)


def cost_of(outcome: Outcome) -> Cost:
    return Cost(**outcome.facts["cost"])
