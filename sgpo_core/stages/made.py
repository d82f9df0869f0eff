"""A stage's result in one run."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from sgpo_core.cost.ledger import Cost
from sgpo_core.store.artifact import Artifact
from sgpo_core.store.records import Role


class NotMadeYet(Exception):
    """A dry run asked for the content of an artifact that does not exist."""


@dataclass(frozen=True, eq=False)
class Made:
    role: Role
    kind: str
    key: str | None
    """A dry run may not know it."""
    found: Artifact | None
    cached: bool = True
    seconds: float = 0.0
    why: tuple[str, ...] = ()
    """Why a dry run misses the cache."""

    def identity(self) -> str:
        if self.key is None:
            raise NotMadeYet
        return self.key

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

    @property
    def path(self) -> Path:
        return self.artifact.path

    def table(self, file: str) -> pl.DataFrame:
        return pl.read_parquet(self.path / file, glob=False)

    def row(self) -> dict[str, Any]:
        path = str(self.found.path) if self.found else None
        row = {"name": self.role.name, "key": self.key, "cached": self.cached, "path": path, "seconds": self.seconds}
        return row | ({"why": list(self.why)} if self.why else {})
