"""A stage makes one artifact. Its fields are all that it can read, and its key is a hash of them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from time import perf_counter
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar

from sgpo_core.cost.ledger import Cost
from sgpo_core.errors import SgpoError
from sgpo_core.stages.workspace import Workspace
from sgpo_core.store.artifact import Artifact, Manifest
from sgpo_core.store.digests import digest
from sgpo_core.store.upkeep import differences

AnyStage = TypeVar("AnyStage", bound="Stage", covariant=True)
SomeStage = TypeVar("SomeStage", bound="Stage")


class NotMadeYet(Exception):
    """A dry run asked for the content of an artifact that does not exist."""


@dataclass(frozen=True, eq=False)
class Outcome(Generic[AnyStage]):
    stage: AnyStage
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

    @property
    def cost(self) -> Cost:
        return Cost(**self.facts["cost"])

    def row(self) -> dict[str, Any]:
        path = str(self.found.path) if self.found else None
        row = {"name": self.stage.name, "key": self.key, "cached": self.cached, "path": path, "seconds": self.seconds}
        return row | ({"why": self.why} if self.why else {})


class Made(Protocol):
    """A stage's outcome in this run, or in an earlier one."""

    @property
    def artifact(self) -> Artifact: ...


class Executor(Protocol):
    """Makes a stage, perhaps within a Prefect task, or only looks it up."""

    def __call__(self, stage: SomeStage, /) -> Outcome[SomeStage]: ...


@dataclass(frozen=True, eq=False)
class Stage(ABC):
    kind: ClassVar[str]
    version: ClassVar[int] = 1
    """Raise it when the same settings and inputs must give another result."""

    workspace: Workspace
    name: str
    commands: tuple[str, ...] = field(default=(), kw_only=True)
    """Those that may build it, beside `run`, `distill` and `merge`. With none, every command may."""

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """Its own settings, as the key holds them."""

    @abstractmethod
    def inputs(self) -> dict[str, Any]:
        """Digests of what it reads."""

    @abstractmethod
    def build(self, folder: Path) -> dict[str, Any]:
        """Writes the artifact's files, and returns its facts."""

    @property
    def after(self) -> Sequence["Outcome[Stage]"]:
        return ()

    def notes(self, artifact: Artifact) -> Iterator[str]:
        """What the user should hear of the result, whether it was cached or not."""
        return iter(())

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
        return self.workspace.find(self.kind, self.key)

    def lock_name(self) -> str:
        return f"{self.kind}-{self.key}"

    def prepare(self) -> None:  # noqa: B027
        """Runs after a cache miss. Devices are reserved here, before locks, or two runs could wait for each other."""

    def publish(self, lock: ExitStack) -> Artifact:
        started, draft = perf_counter(), self.workspace.lease.draft()
        facts = self.build(draft)
        if changed := [name for name, value in self.inputs().items() if value != self.manifest.inputs[name]]:
            raise SgpoError(f"The {changed[0]} of {self.name} changed while it was read. Run the same command again.")
        return self.workspace.publish(
            draft, self.manifest.model_copy(update={"facts": facts, "seconds": perf_counter() - started})
        )

    def make(self) -> Outcome[Self]:
        """Finds the artifact, or else builds it, once among all the runs that share the store."""
        started = perf_counter()
        artifact, cached = self.find(), True
        if artifact is None:
            self.prepare()
            with ExitStack() as lock:
                lock.callback(self.workspace.store.acquire(self.lock_name(), self.name).release)
                if (artifact := self.find()) is None:
                    artifact, cached = self.publish(lock), False
        return Outcome(self, self.key, artifact, cached, perf_counter() - started)


def make(stage: SomeStage) -> Outcome[SomeStage]:
    return stage.make()


def look_up(stage: SomeStage) -> Outcome[SomeStage]:
    """Builds nothing."""
    try:
        found = stage.find()
    except NotMadeYet:
        return Outcome(stage, None, None, cached=False)
    why = [] if found else differences(stage.workspace.store, stage.manifest)
    return Outcome(stage, stage.key, found, cached=found is not None, why=why)
