"""What a run computes with: the engines and the graders. Each starts when a stage first needs it."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, cached_property
from pathlib import Path

from sgpo_core.engines.group import WorkerGroup
from sgpo_core.engines.layout import Base, Layout
from sgpo_core.rewards.grader import Grader
from sgpo_core.rewards.verifier import Verifier
from sgpo_core.stages.shelf import Shelf
from sgpo_core.store.digests import digest


class Workers:
    def __init__(self, group: WorkerGroup, base: Callable[[], Base], shelf: Shelf, graders: int | None) -> None:
        self.group, self._find_base, self._shelf, self._graders = group, base, shelf, graders
        self.before_start: list[Callable[[], object]] = []
        """Checks that a cached run does without. These come before the weights are downloaded."""
        self.after_start: list[Callable[[], None]] = []
        self.will_train = False
        """A sync is then rehearsed at the start, before hours of profiling."""
        self.graded: dict[tuple[str, str], Path] = {}
        """The grades that were given while sampling, by the shard's key and the stage that read its problems."""
        self.grader = cache(self._start_grader)
        self._cleanup = ExitStack()

    @cached_property
    def base(self) -> Base:
        return self._find_base()

    def check_host(self) -> None:
        while self.before_start:
            self.before_start.pop(0)()

    def reserve(self) -> Layout:
        """It comes before any lock of the store, or two runs could wait for each other."""
        self.check_host()
        return self.group.reserve()

    def running(self) -> WorkerGroup:
        self.reserve()
        if self.group.start(self.base, self._shelf.lease.logs, self._shelf.draft) and self.will_train:
            self.group.engines.rehearse_sync()
        trials, self.after_start = self.after_start, []
        for trial in trials:
            trial()
        return self.group

    def close(self) -> None:
        self._cleanup.close()

    def _start_grader(self, verifier: Verifier) -> Grader:
        # A judge's verdicts are paid for, so they stay for as long as a run that asked that judge does.
        if (judge := verifier.settings.judge).url:
            self._shelf.keep("verdicts", digest(judge.identity()))
        return self._cleanup.enter_context(Grader(verifier, self._graders, self._shelf.store.root / "verdicts"))
