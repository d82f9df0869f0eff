"""Keeps the UI true when a flow run is killed, or is tried again under the same id."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from socket import gethostname
from uuid import UUID

from filelock import FileLock
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import ArtifactFilter, FlowFilter, FlowRunFilter, TaskRunFilter
from prefect.context import FlowRunContext
from prefect.exceptions import ObjectNotFound
from prefect.settings import get_current_settings
from prefect.states import Crashed

from sgpo.tasks.labels import FLOW_NAMES

_SECONDS_TO_LOCK = 1
"""A file that is newer may not have been locked yet."""
_KILLED = "Its process was killed. A run with the same settings goes on from the last checkpoint."


@contextmanager
def attempt() -> Iterator[None]:
    """It holds a lock, by which others can tell that the flow run's process is alive."""
    if not ((context := FlowRunContext.get()) and (run := context.flow_run)):
        yield
        return
    with ExitStack() as held:
        # A run does not need a home that can be written to.
        with suppress(OSError):
            held.enter_context(FileLock(file := _locks() / str(run.id)))
            held.callback(file.unlink, missing_ok=True)
        end_killed_runs()
        _clear_earlier_attempts(run.id)
        yield


def _clear_earlier_attempts(run: UUID) -> None:
    """Each stage shows its results again, whether it is cached or not."""
    with get_client(sync_client=True) as client:
        its = ArtifactFilter.model_validate({"flow_run_id": {"any_": [run]}})
        while stale := client.read_artifacts(artifact_filter=its):
            for artifact in stale:
                client.delete_artifact(artifact.id)
        _end_stages(client, FlowRunFilter.model_validate({"id": {"any_": [run]}}))


def end_killed_runs() -> None:
    """A killed process reports nothing, so its stage would be Running for ever."""
    with get_client(sync_client=True) as client:
        for file in _locks().glob("????????-????-????-????-????????????"):
            # The lock of a live run times out, which is an OSError too.
            with suppress(OSError):
                _end_if_killed(client, file)
        _end_stages(client, FlowRunFilter.model_validate({"state": {"type": {"any_": ["CRASHED", "CANCELLED"]}}}))


def _end_if_killed(client: SyncPrefectClient, file: Path) -> None:
    if time.time() - file.stat().st_mtime < _SECONDS_TO_LOCK:
        return
    with FileLock(file, blocking=False):
        with suppress(ObjectNotFound):
            state = client.read_flow_run(run := UUID(file.name)).state
            if state and state.is_running():
                client.set_flow_run_state(run, Crashed(message=_KILLED), force=True)
        file.unlink(missing_ok=True)


def _end_stages(client: SyncPrefectClient, runs: FlowRunFilter) -> None:
    ours = FlowFilter.model_validate({"name": {"any_": FLOW_NAMES}})
    running = TaskRunFilter.model_validate({"state": {"type": {"any_": ["PENDING", "RUNNING"]}, "name": None}})
    for task in client.read_task_runs(flow_filter=ours, flow_run_filter=runs, task_run_filter=running):
        client.set_task_run_state(task.id, Crashed(message=_KILLED), force=True)


def _locks() -> Path:
    """By host, since a shared home may not share its locks."""
    return Path(get_current_settings().home) / "sgpo-running" / gethostname()
