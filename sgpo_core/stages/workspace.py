"""Where stages work: the store, the workers and the grader. Nothing here can change a stage's result."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache, cached_property
from pathlib import Path
from typing import Protocol

from sgpo_core.config.settings import Settings
from sgpo_core.cost.ledger import Cost
from sgpo_core.engines.group import WorkerGroup
from sgpo_core.engines.hardware import Demands
from sgpo_core.engines.layout import Base, Sizing
from sgpo_core.report.trackers import Trackers
from sgpo_core.rewards.grader import Grader
from sgpo_core.rewards.verifier import Verifier
from sgpo_core.stages.model_source import ModelSource
from sgpo_core.stages.preflight import check_before_loading
from sgpo_core.stages.user_files import UserFiles
from sgpo_core.store.artifact import Artifact, Manifest
from sgpo_core.store.runs import Lease
from sgpo_core.store.store import KINDS, Store
from sgpo_core.store.upkeep import changed_settings

_TRACKED = ("run", "train", "evaluate", "compare", "distill")

TRAINING = "training"
"""The progress of all phases together is told under this name, in hundredths."""


class Events(Protocol):
    def say(self, message: str) -> None: ...

    def progress(self, stage: str, done: int, total: int, note: str = "") -> None: ...


class Workspace:
    def __init__(
        self, settings: Settings, store: Store, events: Events, files: UserFiles, workers: WorkerGroup | None
    ) -> None:
        self._settings, self.store, self.events, self.files = settings, store, events, files
        self.checkpoints, self.shard_problems = settings.checkpoints, settings.resources.shard_problems
        self.workers = workers or WorkerGroup(settings.resources, events.say, Demands.of(settings.train))
        self.trust_remote_code = settings.trust_remote_code
        self.rollout_groups, self.title = settings.log.rollout_groups, settings.name or ""
        self.asked_for_samplers = None if settings.resources.samplers is None else settings.resources.samplers > 0
        self.spent: dict[str, Cost] = defaultdict(Cost)
        """What this run computed itself, by the ledger's part."""
        self.graded: dict[tuple[str, str], Path] = {}
        """The grades that this run gave as it sampled, by the shard's key and the stage that read its problems."""
        self.trackers = Trackers()
        self.grader = cache(self._start_grader)
        self._shares_workers = workers is not None
        self._fit: Callable[[], Sizing | None] | None = None
        self._trial: Callable[[], None] | None = None
        self._lease: Lease | None = None
        self._background: Future[None] | None = None
        self._cleanup = ExitStack()
        self._cleanup.callback(workers.end_run if workers else self.workers.close)

    @contextmanager
    def opened(self, command: str | None) -> Iterator[None]:
        """With no command it is a dry run, which writes nothing."""
        with self.store.explaining_disk_errors(), ExitStack() as stack:
            finished = False
            if command is not None:
                settings = self._settings.model_dump(mode="json")
                self._lease = lease = Lease(self.store, command, settings, self.title)
                stack.callback(lambda: lease.close(finished))
                self._claim_stored_models()
                if command in _TRACKED:
                    stack.enter_context(self.trackers.opened(self._settings.log, settings, self.store.root))
            with self._cleanup:
                try:
                    yield
                finally:
                    self.settle()
            finished = True

    @property
    def is_dry(self) -> bool:
        return self._lease is None

    @property
    def lease(self) -> Lease:
        assert self._lease is not None, "a dry run builds nothing"
        return self._lease

    def find(self, kind: str, key: str) -> Artifact | None:
        self.keep(kind, key)
        return self.store.find(kind, key)

    def keep(self, kind: str, key: str) -> None:
        """From `gc`, for as long as this run is kept."""
        if self._lease:
            self._lease.claim(kind, key)

    def note(self, stage: str, artifact: str) -> None:
        """In the run's record, so that its results can be found without its recipe."""
        if self._lease:
            self._lease.note(stage, artifact)

    def changed_settings(self, kind: str) -> list[str]:
        return changed_settings(self.store, kind, self._settings.model_dump(mode="json"))

    def publish(self, draft: Path, manifest: Manifest) -> Artifact:
        self.files.require_unchanged()
        return self.store.publish(draft, manifest)

    def will_train(self, fit: Callable[[], Sizing | None]) -> None:
        """What would stop training is then looked for when the engines start, before hours of profiling."""
        self._fit = fit

    def before_sampling(self, trial: Callable[[], None]) -> None:
        """It runs once the engines are first needed, so a cached run starts none for it."""
        self._trial = trial

    def running_workers(self) -> WorkerGroup:
        if self.workers.start(self._base, self.lease.logs, self.lease.draft) and self._fit:
            self.workers.engines.rehearse_sync()
        trial, self._trial = self._trial, None
        if trial:
            trial()
        return self.workers

    @property
    def model(self) -> ModelSource:
        return self.files.model(self._settings)

    @property
    def context(self) -> int:
        """The longest prompt with its answer that the sampler takes."""
        settings, model = self._settings, self.model
        return max(
            model.prompt_room(tokens, "the answer limit", settings.data.max_prompt_tokens) + tokens
            for tokens in (settings.sampling.max_tokens, settings.eval_max_tokens)
        )

    def base_folder(self) -> str:
        """A server has its own copy of the weights, so sampling on one downloads none."""
        return str(self.model.folder) if self._settings.resources.server else self.model.with_weights()

    def in_background(self, job: Callable[[], None]) -> None:
        """One job at a time. `settle` waits for it, and raises its error."""
        self.settle()
        self._background = self._thread.submit(job)

    def settle(self) -> None:
        if self._background is not None:
            self._background.exception()
            job, self._background = self._background, None
            job.result()

    def _claim_stored_models(self) -> None:
        """A run may start from the weights of an earlier one, which `gc` must then keep."""
        settings = self._settings
        for name in filter(None, (settings.model, settings.train.critic, settings.reward.model, settings.merge.tuned)):
            folder = Path(name).expanduser().resolve()
            for kind in KINDS:
                if folder.is_relative_to(within := (self.store.root / kind).resolve()) and folder != within:
                    self.lease.claim(kind, folder.relative_to(within).parts[0])

    @cached_property
    def _thread(self) -> ThreadPoolExecutor:
        return self._cleanup.enter_context(ThreadPoolExecutor(1, "publishing"))

    def _start_grader(self, verifier: Verifier) -> Grader:
        grader = Grader(verifier, self._settings.resources.grading_workers, self.store.root / "verdicts")
        return self._cleanup.enter_context(grader)

    @cached_property
    def _base(self) -> Base:
        settings, model = self._settings, self.model
        check_before_loading(settings, self.files, self.events.say)
        fitted = self._fit() if self._fit else None
        # Shared engines outlive this run, and the next may have less to spare.
        sizing = None if self._shares_workers else fitted
        lora_rank = max(settings.train.lora_rank or 0, settings.sft.lora_rank or 0) or None
        name = model.repository or ""
        return Base(
            self.base_folder(), self.context, settings.trust_remote_code, name, lora_rank, model.kv_heads, sizing
        )
