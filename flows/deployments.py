"""The deployments that `sgpo serve` offers."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from prefect import Flow, get_client, serve
from prefect.client.schemas.actions import WorkPoolCreate
from prefect.deployments.runner import RunnerDeployment
from prefect.exceptions import ObjectAlreadyExists
from prefect.types.entrypoint import EntrypointType

from sgpo.flows import pipeline
from sgpo.flows.compare import compare

FLOWS: dict[str, Flow[..., Any]] = {
    "full-pipeline": pipeline.full_pipeline,
    "profile": pipeline.profile,
    "plan": pipeline.plan,
    "train": pipeline.train,
    "evaluate": pipeline.evaluate,
    "distill": pipeline.distill,
    "merge": pipeline.merge,
    "compare": compare,
}


def serve_deployments(store: Path, overrides: list[str], limit: int) -> None:
    """Runs them on this host."""
    serve(*_deployments(store.absolute(), overrides), limit=limit, print_starting_message=False, query_seconds=2)


def deploy_to_pool(store: Path, overrides: list[str], pool: str) -> None:
    """Creates a pool of processes unless it exists. Its workers import sgpo from their own environment."""
    from prefect.workers.process import ProcessWorker

    with get_client(sync_client=True) as client, suppress(ObjectAlreadyExists):
        template = ProcessWorker.get_default_base_job_template()
        client.create_work_pool(WorkPoolCreate(name=pool, type="process", base_job_template=template))
    for deployment in _deployments(store, overrides):
        deployment.apply(work_pool_name=pool)


def _deployments(store: Path, overrides: list[str]) -> list[RunnerDeployment]:
    """The store and the overrides become each deployment's defaults."""
    defaults = {"store": str(store)} | ({"overrides": overrides} if overrides else {})
    return [
        RunnerDeployment.from_flow(flow, name=name, parameters=defaults, entrypoint_type=EntrypointType.MODULE_PATH)
        for name, flow in FLOWS.items()
    ]
