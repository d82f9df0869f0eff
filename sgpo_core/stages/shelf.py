"""The store as one run sees it. What the run finds or publishes there stays for as long as the run is kept."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from sgpo_core.store.artifact import Artifact, Manifest
from sgpo_core.store.lease import Lease
from sgpo_core.store.store import Store


class Shelf:
    def __init__(
        self,
        store: Store,
        lease: Lease | None = None,
        guard: Callable[[], None] = lambda: None,
        pinned: Sequence[str] = (),
    ) -> None:
        """Without a lease it is for a dry run, and writes nothing. `guard` may refuse to have anything more stored."""
        self.store, self._lease, self._guard = store, lease, guard
        self.pinned = pinned
        """The artifacts that the run uses as they are, although later revisions may mend them."""
        self._thread = ThreadPoolExecutor(1, "publishing")
        self._background: Future[None] | None = None

    @property
    def is_dry(self) -> bool:
        return self._lease is None

    @property
    def lease(self) -> Lease:
        assert self._lease is not None, "a dry run builds nothing"
        return self._lease

    def keep(self, kind: str, key: str) -> None:
        if self._lease:
            self._lease.claim(kind, key)

    def find(self, kind: str, key: str) -> Artifact | None:
        self.keep(kind, key)
        return self.store.find(kind, key)

    def revision(self, kind: str, key: str) -> str:
        """The key of the one that is pinned, or else of the newest. Each after the first has mended something."""
        stored = self.store.keys(kind, key)
        return max([own for own in stored if f"{kind}/{own}" in self.pinned] or stored, default=key)

    def draft(self) -> Path:
        return self.lease.draft()

    def publish(self, draft: Path, manifest: Manifest) -> Artifact:
        self._guard()
        self.keep(manifest.kind, manifest.key)
        return self.store.publish(draft, manifest)

    def locked(self, name: str, waiting_for: str) -> ExitStack:
        """Among all the runs that share the store."""
        held = ExitStack()
        if self._lease:
            held.callback(self.store.acquire(name, waiting_for).release)
        return held

    def in_background(self, job: Callable[[], None]) -> None:
        """One job at a time. `settle` waits for it, and raises its error."""
        self.settle()
        self._background = self._thread.submit(job)

    def settle(self) -> None:
        if self._background is not None:
            # A signal may break off this wait, and the job must then be waited for again.
            self._background.exception()
            job, self._background = self._background, None
            job.result()

    def close(self) -> None:
        with self._thread:
            self.settle()
