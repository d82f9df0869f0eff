"""The runs in a store: listing them, and finding one by its name or id."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property
from typing import Any

from sgpo_core.config.settings import Settings
from sgpo_core.errors import InputError
from sgpo_core.results.results import Results
from sgpo_core.stages.made import Made
from sgpo_core.stages.shelf import Shelf
from sgpo_core.stages.stage import FAILURES
from sgpo_core.stages.states import PARTS
from sgpo_core.store.artifact import Artifact
from sgpo_core.store.lease import leased
from sgpo_core.store.records import Role, RunRecord, is_running, listed_runs, read_records, work_of
from sgpo_core.store.store import Store


class NoSuchRun(InputError):
    pass


@dataclass(frozen=True)
class Run:
    """A command that trained, with what later evaluations under the same settings added to it."""

    store: Store
    record: RunRecord
    later: list[RunRecord]
    """The finished commands with the same settings that did not train, newest first."""

    @property
    def title(self) -> str:
        return self.record.title or self.record.name or f"{self.settings.plan.name}, seed {self.settings.seed}"

    @cached_property
    def settings(self) -> Settings:
        return Settings.model_validate(self.record.settings)

    @cached_property
    def stages(self) -> list[Made]:
        stages = {stage.name: stage for stage in self.record.stages}
        found = ((own, self.store.find(*own.artifact.split("/"))) for own in stages.values() if own.benchmark)
        spoiled = {(own.policy, own.step, own.benchmark) for own, its in found if its and its.facts.get(FAILURES)}
        # The same settings train another model once the data or the verifier has changed.
        for other in (other for other in self.later if other.artifacts("phase") == self.record.artifacts("phase")):
            mends, spoiled = spoiled if other.started > self.record.started else set(), set()
            new = (
                own for own in other.stages if own.name not in stages or (own.policy, own.step, own.benchmark) in mends
            )
            stages |= {own.name: own for own in new}
        made = []
        for stage in stages.values():
            kind, _, key = stage.artifact.partition("/")
            if kind != "report" and stage.policy != "best":
                made.append(Made(Role(**stage.model_dump(exclude={"artifact"})), kind, key, self.store.find(kind, key)))
        return made

    @property
    def phases(self) -> list[str]:
        """The keys of reinforcement learning, in order. That of a phase under way is among them."""
        return [own.identity() for own in self.stages if own.kind == "phase" and not own.role.policy]

    def newest_state(self) -> Artifact | None:
        """The record of its last step, or if it has not finished, of the furthest whose whole state is stored."""
        paths = {key.partition("-")[0] for key in self.phases}
        claimed = [own.removeprefix("optimizer/") for own in self.record.claims if own.startswith("optimizer/")]
        keys = self.phases[-1:] if self.record.finished else [key for key in claimed if key.partition("-")[0] in paths]
        stored = [key for key in keys if all(self.store.path(part, key).is_dir() for part in PARTS)]
        records = filter(None, (self.store.find("phase", key) for key in stored))
        return max(records, key=lambda own: own.facts["last_step"], default=None)

    def results(self, shelf: Shelf | None = None) -> Results:
        title = self.record.title or self.record.name or ""
        return Results(self.settings, self.stages, shelf or Shelf(self.store), title)

    def require_finished(self) -> None:
        if not self.record.finished:
            raise InputError(
                f"The run {self.title} ({self.record.id}) has not finished. If it has stopped, repeat its command."
            )
        if not self.phases or len(self.results().phases) < len(self.phases):
            raise InputError(f"The store no longer has the training of the run {self.title} ({self.record.id}).")

    def hold(self, shelf: Shelf) -> Results:
        """Its artifacts are safe from `gc` for as long as the command that has this shelf is kept."""
        self.require_finished()
        for stage in self.stages:
            shelf.keep(stage.kind, stage.identity())
            if stage.kind == "phase":
                shelf.lease.note(stage.role, f"phase/{stage.key}")
        return self.results(shelf)

    @contextmanager
    def opened(self, command: str) -> Iterator[Results]:
        self.require_finished()
        with leased(self.store, command, self.record.settings, resumable=False) as lease:
            yield self.hold(Shelf(self.store, lease))

    def row(self) -> dict[str, Any]:
        record, results = self.record, self.results()
        state = "finished" if record.finished else "running" if is_running(self.store, record.id) else "stopped"
        scores = [own.score for policy in ("base", "final") for own in results.scored(policy).values()]
        model = self.store.path("weights", results.last.identity()) if record.finished and results.phases else None
        return {
            **{"id": record.id, "name": record.name, "title": self.title, "finished": record.finished, "state": state},
            **{"started": record.started, "scores": scores, "model": str(model) if model and model.is_dir() else None},
        }


def all_runs(store: Store, listed: bool = False) -> list[Run]:
    """Oldest first. Those that are `listed` leave out the repeats."""
    store.require_existing()
    records, damaged = read_records(store)
    for file in damaged:
        store.say(f"The run record {file} is damaged, so its run is not listed.")
    others = [(work_of(own.settings), own) for own in reversed(records) if own.finished and not own.trains]
    runs = listed_runs(records) if listed else [record for record in records if record.trains]
    works = {run.id: work_of(run.settings) for run in runs}
    return [Run(store, run, [own for work, own in others if work == works[run.id]]) for run in runs]


def find_run(store: Store, wanted: str) -> Run:
    """The newest with this name, passing over any that broke off, or else the one whose id begins or ends so."""
    runs, wanted = all_runs(store), wanted.strip()
    named = [run for run in runs if wanted == run.record.name]
    # A browser shows a run of spaces as one.
    if named := named or [run for run in runs if wanted.split() == run.record.title.split() != []]:
        return ([run for run in named if run.record.finished or is_running(store, run.record.id)] or named)[-1]

    def has_the_id(record: RunRecord) -> bool:
        return any(own.startswith(wanted) or own.endswith(f"-{wanted}") for own in (record.id, *record.earlier_ids))

    if len(found := [run for run in runs if wanted and has_the_id(run.record)]) == 1:
        return found[0]
    names = get_close_matches(wanted, [run.title for run in runs], 1)
    nearest = "".join(f" Did you mean {name!r}?" for name in names)
    problem = f"{len(found)} runs have an id that begins with" if found else "No run is called"
    raise NoSuchRun(f"{problem} {wanted!r} in {store.root}.{nearest} `sgpo runs` lists them.")


def newest_with_samples(store: Store) -> Run:
    """A command such as `sgpo profile` counts too."""
    runs = {run.record.id: run for run in all_runs(store)}
    if not (records := [own for own in read_records(store)[0] if own.resumable and own.artifacts("samples", "phase")]):
        raise InputError(f"Nothing has been sampled in {store.root}.")
    return runs.get(records[-1].id) or Run(store, records[-1], [])
