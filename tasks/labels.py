"""How a flow run appears in the UI's lists."""

from prefect import get_client
from prefect.context import FlowRunContext


def label(name: str, *tags: str) -> None:
    """Every flow is called sgpo, so a run's name and tags are all that tell it from the others."""
    if (context := FlowRunContext.get()) and (run := context.flow_run):
        with get_client(sync_client=True) as client:
            client.update_flow_run(run.id, name=name, tags=sorted({*run.tags, *tags}))
        run.name = name


def is_deployed() -> bool:
    return bool((context := FlowRunContext.get()) and context.flow_run and context.flow_run.deployment_id)
