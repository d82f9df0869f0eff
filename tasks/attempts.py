"""Keeps the UI true when a flow run is killed, or is tried again under the same id."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import UUID

from filelock import FileLock, Timeout
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import ArtifactFilter, FlowFilter, FlowRunFilter, TaskRunFilter
from prefect.context import FlowRunContext
from prefect.exceptions import ObjectNotFound
from prefect.settings import get_current_settings
from prefect.states import Crashed

from sgpo.tasks.labels import FLOW_NAMES

_KILLED = "Its process was killed. A run with the same settings goes on from the last checkpoint."


@contextmanager
def attempt() -> Iterator[None]:
    """It holds a lock, by which others can tell that the flow run's process is alive."""
    if not ((context := FlowRunContext.get()) and (run := context.flow_run)):
        yield
        return
    end_killed_runs()
    with get_client(sync_client=True) as client:
        # Each stage shows its results again, whether it is cached or not.
        its = ArtifactFilter.model_validate({"flow_run_id": {"any_": [run.id]}})
        while stale := client.read_artifacts(artifact_filter=its):
            for artifact in stale:
                client.delete_artifact(artifact.id)
        _end_stages(client, FlowRunFilter.model_validate({"id": {"any_": [run.id]}}))
    with FileLock(file := _locks() / str(run.id)):
        try:
            yield
        finally:
            file.unlink(missing_ok=True)


def end_killed_runs() -> None:
    """A killed process reports nothing, so its stage would be Running for ever."""
    with get_client(sync_client=True) as client:
        for file in _locks().glob("????????-????-????-????-????????????"):
            with suppress(Timeout), FileLock(file, blocking=False):
                with suppress(ObjectNotFound):
                    state = client.read_flow_run(run := UUID(file.name)).state
                    if state and state.is_running():
                        client.set_flow_run_state(run, Crashed(message=_KILLED), force=True)
                file.unlink(missing_ok=True)
        _end_stages(client, FlowRunFilter.model_validate({"state": {"type": {"any_": ["CRASHED", "CANCELLED"]}}}))


def _end_stages(client: SyncPrefectClient, runs: FlowRunFilter) -> None:
    ours = FlowFilter.model_validate({"name": {"any_": FLOW_NAMES}})
    running = TaskRunFilter.model_validate({"state": {"type": {"any_": ["PENDING", "RUNNING"]}}})
    for task in client.read_task_runs(flow_filter=ours, flow_run_filter=runs, task_run_filter=running):
        client.set_task_run_state(task.id, Crashed(message=_KILLED), force=True)


def _locks() -> Path:
    (folder := Path(get_current_settings().home) / "sgpo-running").mkdir(parents=True, exist_ok=True)
    return folder
