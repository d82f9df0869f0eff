"""The task that every stage runs in: make the key, look in the store, call the core, publish to the UI."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from prefect import Task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas import State
from prefect.exceptions import TerminationSignal
from prefect.runtime import task_run
from prefect.states import Cancelled, Completed

from sgpo.tasks import publishing
from sgpo.tasks.cancelling import STOPPED
from sgpo.tasks.labels import is_deployed
from sgpo.tasks.reports import publish_report
from sgpo_core.commands.session import Session
from sgpo_core.config.plan import PlanSettings
from sgpo_core.errors import DownloadError
from sgpo_core.pipeline.setup import UserFiles
from sgpo_core.stages.log import Events
from sgpo_core.stages.made import Made
from sgpo_core.stages.model_source import ModelSource, find_model
from sgpo_core.stages.stage import Stage
from sgpo_core.store.migrations import open_store
from sgpo_core.store.records import Role

_RETRY_SECONDS = [2.0, 10.0, 30.0]


def _is_passing_fault(task: Any, run: Any, state: State[Any]) -> bool:
    return isinstance(state.data, DownloadError)


@contextmanager
def _announcing_retries(events: Events) -> Iterator[None]:
    try:
        yield
    except DownloadError as error:
        if task_run.get_run_count() <= len(_RETRY_SECONDS):
            events.say(f"{error} Trying again.")
        raise


def _retrying_task(function: Callable[..., Any], name: str, description: str) -> Task[..., Any]:
    # The store is the cache. Prefect's own would pickle results, and vanish with its database.
    return Task(
        function,
        name=name,
        description=description,
        cache_policy=NO_CACHE,
        persist_result=False,
        retries=len(_RETRY_SECONDS),
        retry_delay_seconds=_RETRY_SECONDS,
        retry_condition_fn=_is_passing_fault,
    )


def _retried_files(events: Events) -> UserFiles:
    """Keys need a hub model's revision before any stage runs, so finding it is a task of its own."""

    def fetch(name: str, trust_remote_code: bool) -> ModelSource:
        with _announcing_retries(events):
            return find_model(name, trust_remote_code)

    task = _retrying_task(fetch, "fetch-model", "Finds a hub model's revision, configuration and tokenizer.")
    return UserFiles(lambda name, trusted: (find_model if Path(name).expanduser().is_dir() else task)(name, trusted))


_TASKS: dict[str, tuple[str, str, Callable[[Made], None] | None]] = {
    "problems": ("problems", "Reads and cleans problems, and renders prompts.", None),
    "pairs": ("pairs", "Reads prompt and answer pairs, and tokenises them.", None),
    "answers": ("answers", "Keeps the shortest right answer to each problem.", publishing.answers),
    "merged": ("merge", "Merges a tuned model with its origin.", publishing.merge),
    "overlap": ("overlap", "Finds benchmark problems in the training set.", None),
    "samples": ("samples", "Draws samples, and keeps their text.", None),
    "profile": ("profile", "Grades samples into the difficulty table.", None),
    "plan": ("plan", "Filters and buckets the problems into phases.", publishing.plan),
    "phase": ("train", "Trains for one phase.", None),
    "evaluation": ("evaluate", "Grades samples into a benchmark's scores.", publishing.scores),
    "report": ("report", "Writes the HTML report.", publish_report),
}
"""By the kind of artifact: the task's name, its description, and what it shows in the UI."""


class TaskRunner:
    """Runs each stage as a task in the flow's own thread, where it sees signals and cancellation."""

    def __init__(self, events: Events, plan: PlanSettings | None = None) -> None:
        """The difficulty table is shown in the buckets of this plan, though it does not depend on it."""
        self._events, self._show_table = events, partial(publishing.difficulty, plan or PlanSettings())
        self._states: dict[str, State[Any]] = {}

    def __call__(self, stage: Stage, role: Role, make: Callable[[], Made]) -> Made:
        name, description, publish = _TASKS.get(stage.kind, (stage.kind, "", None))
        publish = self._show_table if stage.kind == "profile" else publish
        publish = partial(publishing.phase, stage) if stage.kind == "phase" else publish
        outcomes: list[Made | BaseException] = []

        def run() -> State[Any]:
            try:
                with _announcing_retries(self._events):
                    made = make()
            except (TerminationSignal, KeyboardInterrupt) as stop:
                # Raised within a task, it would count as a crash. It is raised outside.
                outcomes.append(stop)
                return Cancelled(message=STOPPED)
            outcomes.append(made)
            verb = "Cached" if made.cached else f"Made in {made.seconds:.1f} s"
            self._events.say(f"{role.name}: {verb.lower()}, {made.artifact.name}")
            if publish:
                publish(made)
            return Completed(name="Cached" if made.cached else "Completed", message=f"{verb}: {made.artifact.name}")

        task = _retrying_task(run, name, description).with_options(
            task_run_name=role.name.replace("{", "{{").replace("}", "}}")
        )
        upstream: Any = [state for parent in stage.parents if (state := self._states.get(parent.role.name))]
        self._states[role.name] = state = task(wait_for=upstream, return_state=True)
        if outcomes and isinstance(outcomes[0], BaseException):
            raise outcomes[0]
        if not state.is_completed():
            state.result()
        assert isinstance(outcomes[0], Made)
        return outcomes[0]


def in_tasks(store: Path, events: Events, recipe: str | None) -> Session:
    opened, files = open_store(store, events.say), _retried_files(events)
    return Session(opened, events, TaskRunner(events), files, recipe=recipe, is_deployed=is_deployed())
