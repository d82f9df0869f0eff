"""Opens what a command's stages work with: its record in the store, its workers and its cache."""

from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from shlex import quote
from tempfile import TemporaryDirectory
from typing import Self

from sgpo_core.commands.terminal import TerminalEvents
from sgpo_core.config.load import load_settings
from sgpo_core.config.settings import Settings
from sgpo_core.engines.group import WorkerGroup
from sgpo_core.errors import InputError
from sgpo_core.pipeline.engines import working
from sgpo_core.pipeline.setup import Setup, UserFiles
from sgpo_core.results.named_runs import with_runs_found
from sgpo_core.results.results import Results
from sgpo_core.results.runs import Run, find_run
from sgpo_core.stages.cache import Cache, NotCached, Runner, directly
from sgpo_core.stages.log import Events
from sgpo_core.stages.made import Made
from sgpo_core.stages.shelf import Shelf
from sgpo_core.store.lease import leased
from sgpo_core.store.migrations import open_store
from sgpo_core.store.records import Part, profile_to_keep, read_records
from sgpo_core.store.store import Store
from sgpo_core.store.upkeep import changed_settings, named_in

_MOST_NAMED = 6


@dataclass(frozen=True)
class Session:
    store: Store
    events: Events
    runner: Runner = directly
    files: UserFiles = field(default_factory=UserFiles)
    title: str = ""
    recipe: str | None = None
    is_deployed: bool = False
    """With the recipe, it decides how a message says what to run next."""

    @classmethod
    def in_terminal(cls, arguments: Namespace) -> Self:
        events = TerminalEvents()
        return cls(open_store(arguments.store, events.say), events, recipe=getattr(arguments, "recipe", None))

    def settings(self, overrides: Sequence[str]) -> Settings:
        """Those of its recipe."""
        return with_runs_found(load_settings(self.recipe, overrides), self.store)

    @contextmanager
    def in_scratch_store(self, beside: Path | None = None) -> Iterator[Self]:
        """Nothing is cached there, and it is removed afterwards."""
        with TemporaryDirectory(prefix=".sgpo-scratch-", dir=beside) as scratch:
            yield replace(self, store=Store(Path(scratch)))

    @contextmanager
    def opened(
        self,
        settings: Settings,
        command: str,
        *,
        only: Part | None = None,
        redo: str | None = None,
        trains: bool = False,
        resumable: bool = True,
        group: WorkerGroup | None = None,
    ) -> Iterator[tuple[Setup, Cache]]:
        """A command that `trains` is listed as a run. One that is not `resumable` only reads, or checks."""
        setup, values = Setup(settings, self.files), settings.model_dump(mode="json")
        described = {"title": self.title or settings.name or "", "trains": trains, "resumable": resumable}
        pinned = [] if only in ("profile", "plan") else profile_to_keep(read_records(self.store)[0], command, values)
        with (
            leased(self.store, command, values, redo=redo, trained_on=pinned, **described) as lease,
            ExitStack() as stack,
        ):
            stack.callback(self.files.close)
            for name in named_in(self.store, values):
                lease.claim(*name.split("/"))
            shelf = Shelf(self.store, lease, self.files.require_unchanged, pinned)
            workers = stack.enter_context(working(setup, shelf, self.events, group))
            stack.enter_context(closing(shelf))
            cache = Cache(shelf, workers, self.events, self.runner, only, lease.redo[0] if lease.redo else None)
            if resumable and only not in ("profile", "plan"):
                stack.enter_context(cache.trackers.opened(settings.log, values, self.store.root))
            try:
                yield setup, cache
            except NotCached as lack:
                raise InputError(self._advice(command, lack.missing, settings)) from None

    @contextmanager
    def looking(self, settings: Settings, redo: str | None = None) -> Iterator[tuple[Setup, Cache]]:
        """For a dry run, which writes nothing."""
        pinned = profile_to_keep(read_records(self.store)[0], "run", settings.model_dump(mode="json"))
        setup, shelf = Setup(settings, self.files), Shelf(self.store, pinned=pinned)
        with self.store.explaining_disk_errors(), closing(self.files), working(setup, shelf, self.events) as workers:
            yield setup, Cache(shelf, workers, self.events, redo=redo)

    def results(self, setup: Setup, cache: Cache) -> Results:
        """So far."""
        title = self.title or setup.settings.name or ""
        return Results(setup.settings, cache.made.values(), cache.shelf, title, cache.spent)

    def _advice(self, command: str, missing: Made, settings: Settings) -> str:
        changed = changed_settings(self.store, missing.kind, settings.model_dump(mode="json"))
        why = f" The nearest finished run differs in {'; '.join(changed[:_MOST_NAMED])}." if changed else ""
        why = why or (f" Since it last ran: {'; '.join(missing.why)}." if missing.why else "")
        lacks, first = f"needs {missing.role.name}, which is not cached", missing.role.also_by or missing.role.part
        if self.is_deployed:
            return (
                f"sgpo/{command} {lacks}. Run the deployment sgpo/{first} with the same parameters first, or "
                f"sgpo/full-pipeline for everything.{why}"
            )
        line = " ".join(["sgpo", first, *map(quote, filter(None, [self.recipe]))])
        return (
            f"`sgpo {command}` {lacks}. Run `{line}` with the same --set and --store first, or `sgpo run` for "
            f"everything.{why}"
        )


def stored_run(arguments: Namespace) -> Run:
    """For the commands that only read it."""
    if arguments.overrides:
        raise InputError(f"`sgpo {arguments.command}` reads a run as it was, so --set does not apply.")
    return find_run(Session.in_terminal(arguments).store, arguments.run)
