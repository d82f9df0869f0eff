"""Run records: what each command made, and which artifacts it needs, so that eviction and `gc` spare them."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from filelock import Timeout
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from sgpo_core.config.settings import Settings
from sgpo_core.errors import SgpoError
from sgpo_core.store.files import write_atomically
from sgpo_core.store.ownership import LOG, RECORD, clear, entries
from sgpo_core.store.store import Store

Part = Literal["problems", "profile", "plan", "train", "evaluate", "distill", "merge", "report"]

_BESIDE_THE_PATH = {
    "train": ("max_steps", "max_flops", "max_hours"),
    "plan": ("epochs",),
    "data": ("eval",),
    "sft": ("after",),
}


class Role(BaseModel):
    """What a stage is for in one run. Another run may use the same artifact for something else."""

    model_config = ConfigDict(frozen=True)

    part: Part
    name: str
    """For people. Nothing is read out of it."""
    epoch: int = 1
    source: str | None = None
    """The training source or the benchmark file whose problems it reads."""
    benchmark: str | None = None
    policy: str | None = None
    """The weights that it scores, such as base, step or final. In fine-tuning it is before, after or student."""
    step: int | None = None
    also_by: Part | None = Field(default=None, exclude=True)
    """A second command that may make it."""


class StageRecord(Role):
    artifact: str
    """As kind/key."""


class RunRecord(BaseModel):
    id: str
    command: str
    settings: dict[str, Any]
    started: float
    title: str = ""
    status: Literal["unfinished", "finished"] = "unfinished"
    trains: bool = False
    """Whether it is a run in the sense of `sgpo runs`."""
    resumable: bool = True
    """Whether, left unfinished, it holds work that the same command would go on from."""
    stages: list[StageRecord] = Field(default_factory=list)
    claims: list[str] = Field(default_factory=list)
    """Artifacts as kind/key. One that ends in `-` stands for every key that starts so."""
    earlier_ids: list[str] = Field(default_factory=list)
    """Of the attempts that it took over."""
    redo: tuple[str, str] | None = None
    """What `--redo` named, and the id of the attempt that was given it."""
    trained_on: list[str] = Field(default_factory=list)
    """The revisions of the profile that the training which it goes on from began with."""

    @property
    def finished(self) -> bool:
        return self.status == "finished"

    @property
    def name(self) -> str | None:
        return self.settings.get("name")

    def artifacts(self, *kinds: str) -> set[str]:
        return {stage.artifact for stage in self.stages if stage.artifact.partition("/")[0] in kinds}

    def write(self, store: Store) -> None:
        write_atomically(store.root / "runs" / f"{self.id}.json", self.model_dump_json(indent=1))


def read_records(store: Store) -> tuple[list[RunRecord], list[Path]]:
    """The sound records, oldest first, and the files of the damaged ones."""
    records, damaged = [], []
    for path in entries(store.root / "runs", RECORD):
        try:
            records.append(RunRecord.model_validate_json(path.read_bytes()))
        except FileNotFoundError:
            continue
        except ValidationError:
            damaged.append(path)
    return sorted(records, key=lambda record: record.started), damaged


def listed_runs(records: Iterable[RunRecord]) -> list[RunRecord]:
    """A command that only repeated another, was part of a later one or had its scores mended is no run of its own."""
    runs = [record for record in records if record.trains]
    made = {run.id: run.artifacts("profile", "plan", "phase", "evaluation") for run in runs}
    models = {run.id: (run.name, run.artifacts("phase")) for run in runs}

    def covers(one: RunRecord, other: RunRecord) -> bool:
        if not (one.finished and other.finished and models[one.id] == models[other.id]):
            return False
        own, others = made[one.id], made[other.id]
        if own <= others:
            return own == others and one.started < other.started
        return own > others or (one.started > other.started and work_of(one.settings) == work_of(other.settings))

    return [run for run in runs if not any(covers(one, run) for one in runs)]


def is_running(store: Store, run_id: str) -> bool:
    if not lock_file(store, run_id).exists():
        return False
    try:
        with store.lock(f"run-{run_id}").acquire(blocking=False):
            return False
    except Timeout:
        return True


def forget(store: Store, run_id: str) -> None:
    clear(store.root / "runs" / run_id, LOG)
    (store.root / "runs" / f"{run_id}.json").unlink(missing_ok=True)
    lock_file(store, run_id).unlink(missing_ok=True)


def lock_file(store: Store, run_id: str) -> Path:
    return store.root / "locks" / f"run-{run_id}.lock"


def work_of(settings: dict[str, Any]) -> dict[str, Any]:
    """What a run computes, whatever hardware it had."""
    try:
        whole = Settings.model_validate(settings)
    except (ValidationError, SgpoError):
        return settings
    numerics = whole.resources.model_dump(include={"precision", "vllm"})
    return whole.model_dump(exclude={"log", "name", "checkpoints"}) | {"resources": numerics}


def profile_to_keep(records: Iterable[RunRecord], command: str, settings: dict[str, Any]) -> list[str]:
    """A mended profile may give another plan, so a run that goes on from stored training keeps the one that it had.

    Only the very command that finished that training, given again, asks for the failures to be tried again.
    """
    trained = (own for own in records if own.trains and (own.trained_on or own.artifacts("phase")))
    path = _path_of(settings)
    if not (alike := [own for own in trained if _path_of(own.settings) == path]):
        return []
    newest = alike[-1]
    if newest.finished and (newest.command, work_of(newest.settings)) == (command, work_of(settings)):
        return []
    return sorted({*newest.trained_on, *(stage.artifact for stage in newest.stages if stage.part == "profile")})


def _path_of(settings: dict[str, Any]) -> dict[str, Any]:
    """Its work, without what only says where to stop and what to score."""
    work = {name: own for name, own in work_of(settings).items() if name not in ("eval", "distill", "merge")}
    return work | {name: work.get(name, {}) | dict.fromkeys(beside) for name, beside in _BESIDE_THE_PATH.items()}
