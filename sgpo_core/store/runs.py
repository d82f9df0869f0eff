"""Run records: which artifacts each command needs, so that eviction and `gc` spare them."""

import shutil
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal
from uuid import uuid4

from filelock import Timeout
from pydantic import BaseModel, Field, ValidationError

from sgpo_core.config.settings import Settings
from sgpo_core.errors import SgpoError
from sgpo_core.store.ownership import DRAFT, LOG, RECORD, REMOVED, RUN_ID, clear, entries
from sgpo_core.store.store import Store, write_atomically

CLAIMS_LOCK = "claims"


class RunRecord(BaseModel):
    id: str
    command: str
    settings: dict[str, Any]
    started: float
    status: Literal["unfinished", "finished"] = "unfinished"
    claims: list[str] = Field(default_factory=list)
    """Artifacts as kind/key. One that ends in `-` stands for every key that starts so."""
    title: str = ""
    stages: dict[str, str] = Field(default_factory=dict)
    """Each stage's artifact, by the stage's name. Records of the first release lack them."""
    earlier_ids: list[str] = Field(default_factory=list)
    """Of the attempts and repeats that it replaced."""


def run_records(store: Store) -> Iterator[RunRecord]:
    for path in entries(store.root / "runs", RECORD):
        try:
            if (record := RunRecord.model_validate_json(path.read_bytes())).id == path.stem:
                yield record
        except FileNotFoundError:
            continue
        except ValidationError:
            if _lock_file(store, path.stem).exists():
                raise SgpoError(f"The run record {path} is damaged. Delete it; no artifact is lost by that.") from None


def is_running(store: Store, run_id: str) -> bool:
    if not _lock_file(store, run_id).exists():
        return False
    try:
        with store.lock(f"run-{run_id}").acquire(blocking=False):
            return False
    except Timeout:
        return True


def is_claimed(name: str, claims: set[str]) -> bool:
    return name in claims or name.rpartition("-")[0] + "-" in claims


def forget(store: Store, run_id: str) -> None:
    clear(store.root / "runs" / run_id, LOG)
    (store.root / "runs" / f"{run_id}.json").unlink(missing_ok=True)
    _lock_file(store, run_id).unlink(missing_ok=True)


def clear_abandoned_scratch(store: Store, dry_run: bool = False) -> dict[Path, int]:
    """Returns the bytes that sgpo had left in each folder."""
    scratch = store.root / "scratch"
    left = {folder: [folder] for folder in entries(scratch, REMOVED)}
    for folder in entries(scratch, RUN_ID):
        # A linked folder may also hold the running work of another store.
        ours = not scratch.is_symlink() or _lock_file(store, folder.name).exists()
        if ours and not is_running(store, folder.name):
            left[folder] = entries(folder, DRAFT)
    sizes = {folder: sum(map(folder_size, parts)) for folder, parts in left.items() if parts}
    for folder in () if dry_run else left:
        if REMOVED.fullmatch(folder.name):
            shutil.rmtree(folder, ignore_errors=True)
        else:
            clear(folder, DRAFT)
    return sizes


def folder_size(folder: Path) -> int:
    """0 for one that another run is removing."""
    try:
        return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
    except FileNotFoundError:
        return 0


def _lock_file(store: Store, run_id: str) -> Path:
    return store.root / "locks" / f"run-{run_id}.lock"


def work_of(settings: dict[str, Any]) -> dict[str, Any]:
    """What a run computes, whichever release recorded it and whatever hardware it had."""
    try:
        whole = Settings.model_validate(settings)
    except (ValidationError, SgpoError):
        return settings
    numerics = whole.resources.model_dump(include={"precision", "vllm"})
    return whole.model_dump(exclude={"log", "name"}) | {"resources": numerics}


class Lease:
    """A running command's record and scratch folder."""

    def __init__(self, store: Store, command: str, settings: dict[str, Any], title: str = "") -> None:
        store.create()
        run_id = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{uuid4().hex[:6]}"
        self._store, self._changing = store, threading.Lock()
        self._record = RunRecord(id=run_id, command=command, settings=settings, started=time.time(), title=title)
        self._alive = store.lock(f"run-{run_id}")
        self._alive.acquire()
        self._own: set[str] = set()
        self._inherited: set[str] = set()
        self.logs = store.root / "runs" / run_id
        self._scratch = store.root / "scratch" / run_id
        clear_abandoned_scratch(store)
        with store.lock(CLAIMS_LOCK):
            attempts = [record for record in self._earlier() if record.status == "unfinished"]
            self._inherited.update(*(record.claims for record in attempts))
            self._replace(attempts)

    def draft(self) -> Path:
        """An empty folder on the store's file system."""
        folder = self._scratch / uuid4().hex
        folder.mkdir(parents=True)
        return folder

    def claim(self, kind: str, key: str) -> None:
        """Comes before looking an artifact up, so that nothing removes it in between."""
        if f"{kind}/{key}" not in self._own:
            with self._changing, self._store.lock(CLAIMS_LOCK):
                self._own.add(f"{kind}/{key}")
                self._write()

    def note(self, stage: str, artifact: str) -> None:
        with self._changing:
            if self._record.stages.get(stage) != artifact:
                self._record.stages[stage] = artifact
                self._write()

    def evict(self, kind: str, key: str) -> None:
        """Removes an artifact, unless another run needs it."""
        name = f"{kind}/{key}"
        with self._changing, self._store.lock(CLAIMS_LOCK):
            self._own.discard(name)
            self._inherited.discard(name)
            self._write()
            if not any(name in record.claims for record in run_records(self._store)):
                self._store.remove(kind, key)

    def close(self, finished: bool) -> None:
        try:
            clear(self._scratch, DRAFT)
            if finished:
                with self._store.lock(CLAIMS_LOCK):
                    self._record.status, self._inherited = "finished", set()
                    repeated = (record for record in self._earlier() if set(record.claims) <= self._own)
                    self._replace([own for own in repeated if not (self._store.root / "runs" / own.id).exists()])
        finally:
            self._alive.release()

    def _replace(self, records: list[RunRecord]) -> None:
        self._record.earlier_ids += [own for record in records for own in (*record.earlier_ids, record.id)]
        self._write()
        for record in records:
            forget(self._store, record.id)

    def _earlier(self) -> list[RunRecord]:
        """Ended runs of the same command and work."""
        work = work_of(self._record.settings)
        return [
            record
            for record in run_records(self._store)
            if record.command == self._record.command
            and (work_of(record.settings), record.settings.get("name")) == (work, self._record.settings.get("name"))
            and not is_running(self._store, record.id)
        ]

    def _write(self) -> None:
        self._record.claims = sorted(self._own | self._inherited)
        write_atomically(self._store.root / "runs" / f"{self._record.id}.json", self._record.model_dump_json(indent=1))
