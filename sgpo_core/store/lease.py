"""A running command's hold on a store: its record, its claims on artifacts, and its scratch folder."""

import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from uuid import uuid4

from sgpo_core.store.ownership import DRAFT, REMOVED, RUN_ID, clear, entries
from sgpo_core.store.records import Role, RunRecord, StageRecord, forget, is_running, lock_file, read_records, work_of
from sgpo_core.store.store import Store

CLAIMS_LOCK = "claims"


class Lease:
    def __init__(
        self, store: Store, command: str, settings: dict[str, Any], redo: str | None = None, **described: Any
    ) -> None:
        """`described` are further fields of its record."""
        store.create()
        run_id = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{uuid4().hex[:6]}"
        self._store, self._changing = store, threading.Lock()
        self._record = RunRecord(id=run_id, command=command, settings=settings, started=time.time(), **described)
        self._alive = store.lock(f"run-{run_id}")
        self._alive.acquire()
        self._own: set[str] = set()
        self.logs, self._scratch = store.root / "runs" / run_id, store.root / "scratch" / run_id
        clear_abandoned_scratch(store)
        with store.lock(CLAIMS_LOCK):
            attempts = [record for record in self._earlier() if not record.finished]
            self.inherited = {claim for record in attempts for claim in record.claims}
            """What the interrupted attempts at the same work had claimed."""
            self.redo = (redo, run_id) if redo else next((own.redo for own in reversed(attempts) if own.redo), None)
            self._record.redo = self.redo
            self._record.earlier_ids = [own for record in attempts for own in (*record.earlier_ids, record.id)]
            self._write()
            for record in attempts:
                forget(store, record.id)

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

    def note(self, role: Role, artifact: str) -> None:
        noted = StageRecord(**dict(role), artifact=artifact)
        with self._changing:
            if noted not in (stages := self._record.stages):
                self._record.stages = list({stage.name: stage for stage in (*stages, noted)}.values())
                self._write()

    @property
    def record(self) -> RunRecord:
        return self._record

    def give_up_claims(self) -> None:
        """Another record has taken them over."""
        self._own.clear()

    def claimed_alone(self) -> set[str]:
        """What it uses and could evict."""
        others = (record.claims for record in read_records(self._store)[0] if record.id != self._record.id)
        return self._own.difference(*others)

    def evict(self, kind: str, key: str) -> None:
        """Removes an artifact, unless another run needs it, or may have named it in a record that is now damaged."""
        name = f"{kind}/{key}"
        with self._changing, self._store.lock(CLAIMS_LOCK):
            self._own.discard(name)
            self.inherited.discard(name)
            self._write()
            records, damaged = read_records(self._store)
            created = next((found.manifest.created for found in self._store.listing(kind, prefix=key)), 0.0)
            is_in_doubt = damaged and created < self._record.started
            if not (is_in_doubt or any(name in record.claims for record in records)):
                self._store.remove(kind, key)

    def close(self, finished: bool) -> None:
        try:
            clear(self._scratch, DRAFT)
            if finished:
                with self._store.lock(CLAIMS_LOCK):
                    self._record.status, self.inherited = "finished", set()
                    self._write()
                    if self._is_a_repeat() or not (self._own or self._record.resumable):
                        forget(self._store, self._record.id)
        finally:
            self._alive.release()

    def _is_a_repeat(self) -> bool:
        """Whether an earlier record says all that this one does."""
        own = self._record
        return not (own.earlier_ids or self.logs.exists()) and any(
            other.finished
            and (other.title, other.artifacts("phase")) == (own.title, own.artifacts("phase"))
            and self._own <= set(other.claims)
            for other in self._earlier()
        )

    def _earlier(self) -> list[RunRecord]:
        """Ended runs of the same command and work."""
        own = self._record.command, self._record.name, work_of(self._record.settings)
        return [
            record
            for record in read_records(self._store)[0]
            if (record.command, record.name) == own[:2]
            and work_of(record.settings) == own[2]
            and not is_running(self._store, record.id)
        ]

    def _write(self) -> None:
        self._record.claims = sorted(self._own | self.inherited)
        self._record.write(self._store)


@contextmanager
def leased(store: Store, command: str, settings: dict[str, Any], **described: Any) -> Iterator[Lease]:
    with store.explaining_disk_errors():
        lease, finished = Lease(store, command, settings, **described), False
        try:
            yield lease
            finished = True
        finally:
            lease.close(finished)


def clear_abandoned_scratch(store: Store, dry_run: bool = False) -> dict[Path, int]:
    """Returns the bytes that sgpo had left in each folder."""
    scratch = store.root / "scratch"
    left = {folder: [folder] for folder in entries(scratch, REMOVED)}
    for folder in entries(scratch, RUN_ID):
        # A linked folder may also hold the running work of another store.
        ours = not scratch.is_symlink() or lock_file(store, folder.name).exists()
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
