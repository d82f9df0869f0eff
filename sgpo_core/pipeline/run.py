"""What the stages of one command share: settings, the store, the workers and the grader."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Protocol

from sgpo_core.cluster.group import WorkerGroup
from sgpo_core.cluster.layout import Base
from sgpo_core.config.settings import Settings
from sgpo_core.cost.ledger import Cost
from sgpo_core.errors import InputError
from sgpo_core.pipeline.model_source import ModelSource, find_model
from sgpo_core.pipeline.preflight import check_before_loading
from sgpo_core.pipeline.stage import Outcome, Stage
from sgpo_core.report.trackers import Trackers
from sgpo_core.rewards import Grader
from sgpo_core.store.artifact import Artifact
from sgpo_core.store.runs import Lease
from sgpo_core.store.store import Store

if TYPE_CHECKING:
    from sgpo_core.cluster.group import AnyEngines

# For models whose configuration names no limit.
_UNLIMITED_CONTEXT = 2**17


class Events(Protocol):
    def say(self, message: str) -> None: ...

    def progress(self, stage: str, done: int, total: int, note: str = "") -> None: ...


Executor = Callable[[Stage], Outcome]


class Run:
    def __init__(
        self, settings: Settings, store: Store, events: Events, executor: Executor, workers: WorkerGroup | None = None
    ) -> None:
        """Runs that follow one another may share a worker group, which its owner then closes."""
        self.settings, self.store, self.events, self._executor = settings, store, events, executor
        self.workers = workers or WorkerGroup(settings.resources, events.say, settings.train.max_staleness > 0)
        self.outcomes: dict[str, Outcome] = {}
        self.spent: dict[str, Cost] = defaultdict(Cost)
        """What this run computed itself, by command."""
        self.trackers = Trackers()
        self._lease: Lease | None = None
        self._cleanup = ExitStack()
        self._background: Future[None] | None = None
        if workers is None:
            self._cleanup.callback(self.workers.close)

    @contextmanager
    def opened(self, command: str | None) -> Iterator["Run"]:
        """With no command it is a dry run, which writes nothing."""
        with self.store.explaining_disk_errors(), ExitStack() as stack:
            finished = False
            if command is not None:
                settings = self.settings.model_dump(mode="json")
                self._lease = lease = Lease(self.store, command, settings)
                stack.callback(lambda: lease.close(finished))
                if command in ("run", "train", "evaluate", "compare", "distill"):
                    stack.enter_context(self.trackers.opened(self.settings.log, settings, self.store.root))
            with self._cleanup:
                try:
                    yield self
                finally:
                    self.settle()
            finished = True

    def with_settings(self, settings: Settings) -> "Run":
        """Another run on this store, with workers of its own."""
        return Run(settings, self.store, self.events, self._executor)

    def execute(self, stage: Stage) -> Outcome:
        self.outcomes[stage.name] = outcome = self._executor(stage)
        return outcome

    @property
    def lease(self) -> Lease:
        assert self._lease is not None, "a dry run builds nothing"
        return self._lease

    def find(self, kind: str, key: str) -> Artifact | None:
        if self._lease:
            self._lease.claim(kind, key)
        return self.store.find(kind, key)

    def in_background(self, job: Callable[[], None]) -> None:
        """One job at a time. `settle` waits for it, and raises its error."""
        self.settle()
        self._background = self._thread.submit(job)

    def settle(self) -> None:
        if self._background is not None:
            self._background.exception()
            job, self._background = self._background, None
            job.result()

    @cached_property
    def _thread(self) -> ThreadPoolExecutor:
        return self._cleanup.enter_context(ThreadPoolExecutor(1, "publishing"))

    @cached_property
    def model(self) -> ModelSource:
        return find_model(self.settings.model, self.settings.trust_remote_code)

    @cached_property
    def critic(self) -> ModelSource | None:
        name = self.settings.train.critic
        return find_model(name, self.settings.trust_remote_code) if name else None

    @cached_property
    def reward_model(self) -> ModelSource | None:
        name = self.settings.reward.model
        return find_model(name, self.settings.trust_remote_code) if name else None

    @cached_property
    def grader(self) -> Grader:
        return self._cleanup.enter_context(Grader(self.settings.reward, self.settings.resources.grading_workers))

    def prompt_room(self, max_tokens: int, setting: str) -> int:
        """The longest prompt that leaves an answer of this length room in the model's context."""
        context = self.model.context or _UNLIMITED_CONTEXT
        wanted = self.settings.data.max_prompt_tokens
        if max_tokens + (wanted or 1) > context:
            prompt = f"data.max_prompt_tokens = {wanted}" if wanted else "a prompt"
            raise InputError(
                f"{setting} = {max_tokens} and {prompt} cannot fit the context of {self.model.name}, "
                f"which is {context} tokens."
            )
        return wanted or context - max_tokens

    def engines(self) -> "AnyEngines":
        return self.workers.engines(self._base, self.lease.logs, self.lease.draft)

    def base_folder(self) -> str:
        """A server has its own copy of the weights, so sampling on one downloads none."""
        return str(self.model.folder) if self.settings.resources.server else self.model.with_weights()

    @cached_property
    def _base(self) -> Base:
        check_before_loading(self)
        settings = self.settings
        longest = max(
            self.prompt_room(tokens, "the answer limit") + tokens
            for tokens in (settings.sampling.max_tokens, settings.eval_max_tokens)
        )
        return Base(self.base_folder(), longest, settings.trust_remote_code, self.model.repository or "")
