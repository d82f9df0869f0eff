"""The runs in a store: listing them, and finding one by its name or id."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property
from typing import Any

from sgpo_core.config.data import WeightedSource
from sgpo_core.config.settings import Settings
from sgpo_core.errors import InputError
from sgpo_core.problems import benchmarks_by_name
from sgpo_core.stages.results import Results
from sgpo_core.stages.user_files import UserFiles
from sgpo_core.stages.workspace import Events, Workspace
from sgpo_core.store.artifact import Artifact
from sgpo_core.store.runs import RunRecord, is_running, run_records, work_of
from sgpo_core.store.store import Store

_TRAINING = ("run", "train", "compare")
_RESULTS = ("problems", "samples", "profile", "plan", "phase", "evaluation")


@dataclass(frozen=True)
class Run:
    """A command that trained, with what later evaluations under the same settings added to it."""

    store: Store
    record: RunRecord
    evaluations: list[RunRecord]

    @property
    def name(self) -> str | None:
        return self.record.settings.get("name")

    @property
    def title(self) -> str:
        return self.record.title or self.name or f"{self.settings.plan.name}, seed {self.settings.seed}"

    @property
    def finished(self) -> bool:
        return self.record.status == "finished"

    @cached_property
    def settings(self) -> Settings:
        values = self.record.settings
        if isinstance(sources := values["data"]["train"], list):
            # A record spells out a source's defaults, which would hide the options that it took from `data`.
            own = [
                each if isinstance(each, str) else WeightedSource(**each).model_dump(exclude_defaults=True)
                for each in sources
            ]
            values = values | {"data": values["data"] | {"train": own}}
        return Settings.model_validate(values)

    @cached_property
    def artifacts(self) -> dict[str, Artifact]:
        """By their stages' names."""
        own = self._artifacts_of(self.record)
        for later in map(self._artifacts_of, self.evaluations):
            # The same settings train another model once the data or the verifier has changed.
            if _policies(later, "evaluate-final-") & {artifact.manifest.key for artifact in own.values()}:
                own = {name: artifact for name, artifact in later.items() if "eval" in name} | own
        return own

    @property
    def phases(self) -> list[str]:
        """Their keys, in order. That of a phase under way is among them."""
        named = self.record.stages or {name: artifact.name for name, artifact in self.artifacts.items()}
        return [artifact.partition("/")[2] for name, artifact in named.items() if name.startswith("train-epoch")]

    def results(self, events: Events) -> Results:
        workspace = Workspace(self.settings, self.store, events, UserFiles(), None)
        workspace.title = self.record.title or self.name or ""
        return Results(self.settings, workspace, self.artifacts)

    @contextmanager
    def opened(self, command: str, events: Events) -> Iterator[Results]:
        """Its artifacts are safe from `gc` meanwhile."""
        if not self.finished:
            raise InputError(
                f"The run {self.title} ({self.record.id}) has not finished. If it has stopped, repeat its command."
            )
        results = self.results(events)
        if not results.phases or any(self.store.find("phase", key) is None for key in self.phases):
            raise InputError(f"The store no longer has the training of the run {self.title} ({self.record.id}).")
        with results.workspace.opened(command):
            for artifact in self.artifacts.values():
                results.workspace.keep(artifact.manifest.kind, artifact.manifest.key)
            yield results

    def row(self, events: Events) -> dict[str, Any]:
        record, results = self.record, self.results(events)
        state = "finished" if self.finished else "running" if is_running(self.store, record.id) else "stopped"
        scores = sorted(
            (own.score for own in results.evaluations if own.policy != "step"), key=lambda own: own["policy"]
        )
        model = self.store.path("weights", results.last.key) if self.finished and results.phases else None
        return {
            **{"id": record.id, "name": self.name, "title": self.title, "finished": self.finished, "state": state},
            **{"started": record.started, "scores": scores, "model": str(model) if model and model.is_dir() else None},
        }

    def _artifacts_of(self, record: RunRecord) -> dict[str, Artifact]:
        def find(name: str) -> Artifact | None:
            kind, _, key = name.partition("/")
            return self.store.find(kind, key) if kind in (*_RESULTS, "pairs", "overlap") else None

        if record.stages:
            return {stage: artifact for stage, name in record.stages.items() if (artifact := find(name))}
        found = sorted(filter(None, map(find, record.claims)), key=lambda artifact: artifact.manifest.created)
        return _by_stage(found, self.settings)


def _policies(artifacts: dict[str, Artifact], prefix: str) -> set[str]:
    own = (artifact.manifest for name, artifact in artifacts.items() if name.startswith(prefix))
    return {manifest.inputs["policy"] for manifest in own if manifest.kind == "samples"}


def _by_stage(artifacts: list[Artifact], settings: Settings) -> dict[str, Artifact]:
    """For the first release's records. A manifest has its maker's name for the stage, and that may be another run."""
    phases = [own.manifest for own in artifacts if own.manifest.kind == "phase"]
    finals = {own.key for own in phases} - {own.inputs["parent"] for own in phases}
    policies = {own.manifest.key: own.manifest.inputs["policy"] for own in artifacts if own.manifest.kind == "samples"}
    benchmarks, named = list(benchmarks_by_name(settings.data)), {}
    for artifact in artifacts:
        manifest, name = artifact.manifest, artifact.manifest.stage
        if parts := re.fullmatch(r"(evaluate|problems)-(eval|student|(?<=evaluate-)\w+)-(.+)", name, re.DOTALL):
            suffix = "-samples" if manifest.kind == "samples" else ""
            benchmark = benchmarks[0] if len(benchmarks) == 1 else parts[3].removesuffix(suffix)
            policy = policies.get(manifest.inputs.get("samples", manifest.key))
            role = parts[2] if parts[2].startswith("step") else "final" if policy in finals else "base"
            name = (
                f"problems-eval-{benchmark}" if manifest.kind == "problems" else f"evaluate-{role}-{benchmark}{suffix}"
            )
        named[name] = artifact
    return named


def all_runs(store: Store) -> list[Run]:
    """Oldest first."""
    if not store.exists:
        raise InputError(f"There is no store in {store.root}. A run makes one; --store names another.")
    records = sorted(run_records(store), key=lambda record: record.started)
    evaluations = [
        (work_of(own.settings), own) for own in records if own.command == "evaluate" and own.status == "finished"
    ]
    trained = [(work_of(record.settings), record) for record in records if record.command in _TRAINING]
    return [Run(store, record, [own for its, own in reversed(evaluations) if its == work]) for work, record in trained]


def distinct_runs(store: Store) -> list[Run]:
    """A command that only repeated another, or was part of a later one, is no run of its own."""
    runs = all_runs(store)
    made = [{artifact.name for artifact in run.artifacts.values()} for run in runs]

    def covers(one: int, other: int) -> bool:
        is_alike = runs[one].name == runs[other].name and runs[one].finished and runs[other].finished
        return is_alike and (made[one] > made[other] or (made[one] == made[other] and one < other))

    return [run for other, run in enumerate(runs) if not any(covers(one, other) for one in range(len(runs)))]


def find_run(store: Store, wanted: str) -> Run:
    """The newest with this name, passing over any that broke off, or else the one whose id begins or ends so."""
    runs = all_runs(store)
    if named := [run for run in runs if wanted == run.name] or [
        run for run in runs if wanted == run.record.title != ""
    ]:
        return ([run for run in named if run.finished or is_running(store, run.record.id)] or named)[-1]
    found = [
        run
        for run in runs
        if wanted
        and any(
            own.startswith(wanted) or own.endswith(f"-{wanted}") for own in (run.record.id, *run.record.earlier_ids)
        )
    ]
    if len(found) == 1:
        return found[0]
    nearest = "".join(
        f" Did you mean {name!r}?" for name in get_close_matches(wanted, [run.name or "" for run in runs], 1)
    )
    problem = f"{len(found)} runs have an id that begins with" if found else "No run is called"
    raise InputError(f"{problem} {wanted!r} in {store.root}.{nearest} `sgpo runs` lists them.")
