"""Weights to sample or train from: a model's own, or those that a stage made of them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from sgpo_core.errors import InputError
from sgpo_core.stages.keys import Unkeyed
from sgpo_core.stages.made import Made
from sgpo_core.stages.model_source import ModelSource
from sgpo_core.stages.saved_models import whole_model
from sgpo_core.stages.shelf import Shelf
from sgpo_core.stages.stage import Stage
from sgpo_core.stages.workers import Workers
from sgpo_core.store.records import Role
from sgpo_core.training.options import ADAPTER


@dataclass(frozen=True, eq=False)
class Weights:
    model: ModelSource
    made: Made | None = None
    start: Unkeyed["Weights | None"] = None
    """Those that an adapter among them applies to."""
    stage: Unkeyed["Trainable | None"] = None
    """It makes them again, if they were evicted."""

    def identity(self) -> str:
        return self.made.identity() if self.made else self.model.identity

    def lacking(self, shelf: Shelf, *parts: str) -> list[tuple[Stage, Role]]:
        """The stage that must run again, unless these parts of its state are stored."""
        if not (self.stage and self.made and self.made.found):
            return []
        key, parts = self.made.identity(), parts or ("weights",)
        # A record appears before its state, whose writer holds the lock until that is published too.
        shelf.settle()
        shelf.locked(f"phase-{key.partition('-')[0]}", self.made.role.name).close()
        is_stored = all(shelf.find(part, key) for part in parts)
        return [] if is_stored else [(replace(self.stage, needs=parts), self.made.role)]

    def lacking_for_samples(self, shelf: Shelf, workers: Workers) -> list[tuple[Stage, Role]]:
        return [] if workers.group.holds(self.identity()) else self.lacking(shelf)

    def folder(self, shelf: Shelf) -> str:
        """Of the whole model."""
        if not self.made:
            return self.model.with_weights()
        return str(stored_model(shelf, self.made, lambda: self.model, self.model.trust_remote_code))

    def load(self, shelf: Shelf, workers: Workers) -> None:
        """Into the sampler, unless the engines hold them."""
        workers.running().have_weights(self.identity(), lambda: self._files(shelf, workers))

    def _files(self, shelf: Shelf, workers: Workers) -> tuple[str, str | None]:
        """Merged weights lose most of a small update when a sampler rounds them, so it gets the adapter itself."""
        if not self.made and str(self.model.folder) == workers.base.folder:
            return workers.base.folder, None
        folder = self.folder(shelf)
        if not (self.start and (adapter := Path(folder, ADAPTER)).is_dir()):
            return folder, None
        return self.start.folder(shelf) if self.start.made else workers.base.folder, str(adapter)


@dataclass(frozen=True, eq=False)
class Trainable(Stage):
    needs: Unkeyed[tuple[str, ...]] = ()
    """The parts of its state that must be stored, beside its record, for it to count as cached."""


def stored_model(shelf: Shelf, made: Made, base: Callable[[], ModelSource], trusted: bool) -> Path:
    """The folder of the model that a phase or a merge gave."""
    shelf.settle()
    if not (found := shelf.find("weights" if made.kind == "phase" else made.kind, made.identity())):
        raise InputError(f"The store no longer has the weights of {made.role.name}, weights/{made.key}.")
    return whole_model(shelf, found, base, trusted)
