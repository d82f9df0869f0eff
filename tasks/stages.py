"""The task that every stage runs in: make the key, look in the store, call the core, publish to the UI."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from prefect import Task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas import State
from prefect.exceptions import TerminationSignal
from prefect.runtime import task_run
from prefect.states import Cancelled, Completed
from prefect.utilities.annotations import opaque

from sgpo.tasks import publishing
from sgpo.tasks.cancelling import STOPPED
from sgpo.tasks.reports import publish_report
from sgpo_core.errors import DownloadError
from sgpo_core.stages.model_source import ModelSource, find_model
from sgpo_core.stages.stage import Outcome, SomeStage, Stage
from sgpo_core.stages.user_files import UserFiles
from sgpo_core.stages.workspace import Events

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


def retried_files(events: Events) -> UserFiles:
    """Keys need a hub model's revision before any stage runs, so finding it is a task of its own."""

    def fetch(name: str, trust_remote_code: bool) -> ModelSource:
        with _announcing_retries(events):
            return find_model(name, trust_remote_code)

    task = _retrying_task(fetch, "fetch-model", "Finds a hub model's revision, configuration and tokenizer.")
    return UserFiles(lambda name, trusted: (find_model if Path(name).expanduser().is_dir() else task)(name, trusted))


def _stage_task(name: str, description: str, publish: Callable[[Outcome[Any]], None] | None = None) -> Task[..., Any]:
    def make(stage: Stage, outcomes: list[Outcome[Any] | BaseException]) -> State[Any]:
        try:
            with _announcing_retries(stage.workspace.events):
                outcome = stage.make()
        except (TerminationSignal, KeyboardInterrupt) as stop:
            # Raised within a task, it would count as a crash. The executor raises it outside.
            outcomes.append(stop)
            return Cancelled(message=STOPPED)
        outcomes.append(outcome)
        verb = "Cached" if outcome.cached else f"Made in {outcome.seconds:.1f} s"
        stage.workspace.events.say(f"{stage.name}: {verb.lower()}, {outcome.artifact.name}")
        if publish:
            publish(outcome)
        return Completed(name="Cached" if outcome.cached else "Completed", message=f"{verb}: {outcome.artifact.name}")

    return _retrying_task(make, name, description)


TASKS = {
    "problems": _stage_task("problems", "Reads and cleans problems, and renders prompts."),
    "pairs": _stage_task("pairs", "Reads prompt and answer pairs, and tokenises them."),
    "answers": _stage_task("answers", "Keeps the shortest right answer to each problem.", publishing.answers),
    "merged": _stage_task("merge", "Merges a tuned model with its origin.", publishing.merge),
    "overlap": _stage_task("overlap", "Finds benchmark problems in the training set."),
    "samples": _stage_task("samples", "Draws samples, and keeps their text."),
    "profile": _stage_task("profile", "Grades samples into the difficulty table.", publishing.difficulty),
    "plan": _stage_task("plan", "Filters and buckets the problems into phases.", publishing.plan),
    "phase": _stage_task("train", "Trains for one phase.", publishing.phase),
    "evaluation": _stage_task("evaluate", "Grades samples into a benchmark's scores.", publishing.scores),
    "report": _stage_task("report", "Writes the HTML report.", publish_report),
}


class TaskExecutor:
    """Runs each stage as a task in the flow's own thread, where it sees signals and cancellation."""

    def __init__(self) -> None:
        self._states: dict[Outcome[Stage], State[Any]] = {}

    def __call__(self, stage: SomeStage) -> Outcome[SomeStage]:
        task = TASKS[stage.kind].with_options(task_run_name=stage.name.replace("{", "{{").replace("}", "}}"))
        upstream: Any = [self._states[outcome] for outcome in stage.after]
        outcomes: list[Any] = []
        state = task(opaque(stage), opaque(outcomes), wait_for=upstream, return_state=True)
        if outcomes and isinstance(outcomes[0], BaseException):
            raise outcomes[0]
        if not state.is_completed():
            state.result()
        outcome: Outcome[SomeStage] = outcomes[0]
        self._states[outcome] = state
        return outcome
