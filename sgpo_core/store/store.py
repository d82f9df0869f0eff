"""A folder of artifacts by kind and key. artifacts/README.md describes the format."""

import errno
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

from filelock import BaseFileLock, FileLock, Timeout

from sgpo_core.errors import InputError, SgpoError
from sgpo_core.store.artifact import (
    FORMAT,
    MANIFEST,
    Artifact,
    Damaged,
    FileRecord,
    Manifest,
    library_versions,
    refuse_newer,
)
from sgpo_core.store.digests import file_digest
from sgpo_core.store.files import flush, write_atomically
from sgpo_core.store.ownership import KEY, why_spared

KINDS = (
    "given",
    "problems",
    "pairs",
    "overlap",
    "shard",
    "samples",
    "profile",
    "plan",
    "phase",
    "rollouts",
    "checkpoint",
    "weights",
    "optimizer",
    "evaluation",
    "answers",
    "merged",
    "report",
)

_MARKER = "store.json"
_CANNOT_WRITE = (errno.EROFS, errno.EACCES, errno.EPERM, errno.ENOTDIR, errno.EEXIST, errno.EXDEV)


class Store:
    def __init__(self, root: Path, say: Callable[[str], None] = lambda _: None) -> None:
        """Writes nothing until `create`."""
        self.root, self.say = root.expanduser().absolute(), say
        self._sound: dict[tuple[Path, float | None], bool] = {}
        """By path and time of creation, since an artifact may be made again."""
        if self.root.exists() and not self.root.is_dir():
            raise InputError(f"The store {self.root} is not a folder.")
        marker, self.format = self.root / _MARKER, FORMAT
        try:
            self.format = json.loads(marker.read_bytes())["format"]
            refuse_newer(self.format, self.root)
        except (FileNotFoundError, NotADirectoryError):
            pass
        except (ValueError, KeyError, TypeError, IsADirectoryError):
            raise InputError(
                f"{marker} is not sgpo's, or is damaged. If it is yours, choose another --store. "
                f'sgpo writes it as {{"format": {FORMAT}}}.'
            ) from None

    @property
    def exists(self) -> bool:
        return os.path.lexists(self.root / _MARKER)

    def require_existing(self) -> None:
        if not self.exists:
            raise InputError(f"There is no store in {self.root}. A run makes one; --store names another.")

    def create(self) -> None:
        for folder in ("locks", "runs", "scratch"):
            (self.root / folder).mkdir(parents=True, exist_ok=True)
        if not self.exists:
            self.mark_up_to_date()

    def mark_up_to_date(self) -> None:
        write_atomically(self.root / _MARKER, json.dumps({"format": FORMAT}))
        self.format = FORMAT

    def path(self, kind: str, key: str) -> Path:
        return self.root / kind / key

    def keys(self, kind: str, prefix: str = "") -> list[str]:
        paths = (self.root / kind).glob(f"{prefix}*")
        return sorted(path.name for path in paths if KEY.fullmatch(path.name) and path.is_dir())

    def find(self, kind: str, key: str) -> Artifact | None:
        """Only a sound artifact. Each is hashed once in a process, and a damaged one is named."""
        path = self.path(kind, key)
        if not path.is_dir():
            return None
        copy: tuple[Path, float | None] = path, None
        try:
            artifact = Artifact.read(path)
            if (copy := (path, artifact.manifest.created)) not in self._sound:
                artifact.verify()
            return artifact if self._sound.setdefault(copy, True) else None
        except (Damaged, FileNotFoundError) as damage:
            if path.is_dir() and copy not in self._sound:
                self.say(f"Damaged artifact: {damage}. It is not used, and is rebuilt if a stage needs it.")
            self._sound[copy] = False
            return None

    def listing(self, *kinds: str, prefix: str = "") -> Iterator[Artifact]:
        """Every artifact whose manifest is sound. Their files are not checked."""
        for kind in kinds or KINDS:
            for key in self.keys(kind, prefix):
                with suppress(Damaged):
                    yield Artifact.read(self.path(kind, key))

    def publish(self, draft: Path, manifest: Manifest) -> Artifact:
        """Renames a finished folder into place. The caller holds the lock, and a sound artifact is never replaced."""
        if existing := self.find(manifest.kind, manifest.key):
            shutil.rmtree(draft)
            return existing
        files = {
            file.relative_to(draft).as_posix(): FileRecord(bytes=file.stat().st_size, xxh3=file_digest(file))
            for file in sorted(draft.rglob("*"))
            if file.is_file()
        }
        stamps = {"files": files, "created": time.time(), "libraries": library_versions()}
        manifest.model_copy(update=stamps).write(draft)
        for name in files:
            # safetensors makes files that only their owner can read.
            shutil.copymode(draft / MANIFEST, draft / name)
        return self.place(draft, manifest)

    def place(self, draft: Path, manifest: Manifest) -> Artifact:
        """For a folder that has its manifest, and whose files are as that says."""
        for written in (*draft.rglob("*"), draft):
            flush(written)
        path = self.path(manifest.kind, manifest.key)
        if reason := self.remove(manifest.kind, manifest.key):
            aside = path.rename(path.with_name(f"{path.name}.kept-{uuid4().hex[:6]}"))
            self.say(f"{path} is in the way, and {reason}. It is now {aside}.")
        path.parent.mkdir(exist_ok=True)
        draft.rename(path)
        flush(path.parent)
        artifact = Artifact.read(path)
        self._sound[path, artifact.manifest.created] = True
        return artifact

    def remove(self, kind: str, key: str) -> str | None:
        """Returns the reason if it is left alone. It is renamed away first, so that no reader meets half of it."""
        path, doomed = self.path(kind, key), self.root / "scratch" / f"removed-{uuid4().hex}"
        if reason := why_spared(path):
            return reason if os.path.lexists(path) else None
        with suppress(FileNotFoundError):
            path.rename(doomed)
        shutil.rmtree(doomed, ignore_errors=True)
        return None

    def redone(self, key: str) -> int:
        """How often the stage with this key was asked for anew, with `--redo`."""
        return sum(1 for _ in (self.root / "redone").glob(f"{key}-*"))

    def redo(self, key: str, run_id: str) -> None:
        """It counts once for a run, however often that resumes."""
        (self.root / "redone").mkdir(exist_ok=True)
        (self.root / "redone" / f"{key}-{run_id}").touch()

    def lock(self, name: str) -> BaseFileLock:
        """The kernel releases it when its holder dies. Any thread may release it."""
        return FileLock(self.root / "locks" / f"{name}.lock", thread_local=False)

    def acquire(self, name: str, waiting_for: str) -> BaseFileLock:
        lock = self.lock(name)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            self.say(f"Waiting for another run, which is making {waiting_for}.")
            lock.acquire(poll_interval=0.2)
        return lock

    @property
    def free_space(self) -> int:
        return shutil.disk_usage(next(folder for folder in (self.root, *self.root.parents) if folder.exists())).free

    def require_space(self, needed: int, purpose: str) -> None:
        if (free := self.free_space) < needed:
            raise SgpoError(
                f"{purpose} needs about {needed / 1e9:.3g} GB of disk space in {self.root}, and {free / 1e9:.3g} GB "
                "is free. Run `sgpo artifacts gc`, or choose another --store."
            )

    @contextmanager
    def explaining_disk_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            code = error.errno if isinstance(error, OSError) else None
            # polars and pyarrow put the system's error in their own messages.
            if code in (errno.ENOSPC, errno.EDQUOT) or os.strerror(errno.ENOSPC) in str(error):
                raise SgpoError(
                    f"The disk is full: {error}. The store {self.root} is sound. "
                    "Free some space, for example with `sgpo artifacts gc`, and run the same command again."
                ) from error
            path = Path(str(getattr(error, "filename", "")))
            if code in _CANNOT_WRITE and (path.is_relative_to(self.root) or self.root.is_relative_to(path)):
                raise InputError(f"Cannot write to the store {self.root}: {error}") from error
            raise
