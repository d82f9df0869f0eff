"""How a flow run appears in the UI's lists."""

from typing import Any

from prefect import get_client
from prefect.context import FlowRunContext

from sgpo_core.config.load import holds_secret

FLOW_NAMES = ("sgpo", "sgpo-compared")


def label(name: str | None, *tags: str) -> None:
    """Every flow is called sgpo, so a run's name and tags are all that tell it from the others."""
    if (context := FlowRunContext.get()) and (run := context.flow_run):
        is_named_in_code = bool(context.flow and context.flow.flow_run_name)
        run.name, run.tags = run.name if is_named_in_code else name or run.name, sorted({*run.tags, *tags})
        with get_client(sync_client=True) as client:
            client.update_flow_run(run.id, name=run.name, tags=run.tags)


def scrub_secrets() -> None:
    """Prefect saved the run's parameters before sgpo saw them. The settings then refuse what is taken out here."""

    def scrubbed(value: Any) -> Any:
        if isinstance(value, list):
            return [*map(scrubbed, value)]
        return "(it held a secret)" if isinstance(value, str) and holds_secret(value) else value

    if (context := FlowRunContext.get()) and (run := context.flow_run):
        parameters = {name: scrubbed(value) for name, value in run.parameters.items()}
        if parameters != run.parameters:
            with get_client(sync_client=True) as client:
                client.update_flow_run(run.id, parameters=parameters)


def is_deployed() -> bool:
    return bool((context := FlowRunContext.get()) and context.flow_run and context.flow_run.deployment_id)
