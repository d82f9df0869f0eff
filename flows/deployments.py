"""The deployments that `sgpo serve` offers."""

from pathlib import Path
from typing import Any

from prefect import Flow, serve
from prefect.deployments.runner import RunnerDeployment
from prefect.types.entrypoint import EntrypointType

from sgpo.flows import pipeline
from sgpo.flows.compare import compare

FLOWS: dict[str, Flow[..., Any]] = {
    "full-pipeline": pipeline.full_pipeline,
    "profile": pipeline.profile,
    "plan": pipeline.plan,
    "train": pipeline.train,
    "evaluate": pipeline.evaluate,
    "compare": compare,
}


def serve_deployments(store: Path, overrides: list[str], limit: int) -> None:
    """The store and the overrides become each deployment's defaults."""
    defaults = {"store": str(store.absolute())} | ({"overrides": overrides} if overrides else {})
    deployments = [
        RunnerDeployment.from_flow(flow, name=name, parameters=defaults, entrypoint_type=EntrypointType.MODULE_PATH)
        for name, flow in FLOWS.items()
    ]
    serve(*deployments, limit=limit, print_starting_message=False, query_seconds=2)
