"""What a flow run is listed as. It follows from the parameters alone, so a run that waits or is refused has it too."""

from collections.abc import Mapping
from typing import Any

from prefect import get_client
from prefect.client.schemas.filters import FlowFilter, FlowRunFilter

from sgpo_core.config.load import given, holds_secret
from sgpo_core.config.titles import title_of

# Prefect takes no dotted parameter names, so the settings that change most often are parameters of their own.
_SHORTCUTS = {"model": "model", "train_data": "data.train", "reward": "reward.verifier", "alpha": "plan.alpha"}
_SHORTCUTS |= {"student": "distill.student", "tuned": "merge.tuned", "name": "name"}
_OF_A_RUN = ("full-pipeline", "train", "evaluate")
"""These are listed under the run's own title, so that a name in the list can be given to a form."""


def as_typed(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """A form's fields take line breaks, and keep an empty text where one was deleted."""

    def cleaned(name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [own if name == "overrides" else own.strip() for own in value if own.strip()]
        return value.strip() if isinstance(value, str) else value

    return {name: own for name, value in parameters.items() if (own := cleaned(name, value)) != ""}


def overrides_in(parameters: Mapping[str, Any]) -> list[str]:
    named = {key: parameters.get(name) for name, key in _SHORTCUTS.items()}
    return [*(parameters.get("overrides") or ()), *given(named)]


def listed_as(deployment: str, parameters: Mapping[str, Any]) -> str:
    def shown(*names: str) -> list[str]:
        values = (own if isinstance(own := parameters.get(name), list) else [own] for name in names)
        return [text for texts in values for text in texts if text and not holds_secret(text)]

    title = title_of(
        parameters.get("recipe"), [*(f"continues={own}" for own in shown("from_run")), *overrides_in(parameters)]
    )
    title = ", ".join(shown("run", "runs") or [title, *shown("strategies", "sweeps")])
    return title if deployment in _OF_A_RUN else f"{deployment}: {title}"


def name_waiting_runs() -> None:
    """A form gives each run a random name, which would stand until its turn came."""
    waiting = FlowRunFilter.model_validate({"state": {"type": {"any_": ["SCHEDULED"]}}})
    ours = FlowFilter.model_validate({"name": {"any_": ["sgpo"]}})
    with get_client(sync_client=True) as client:
        for run in client.read_flow_runs(flow_filter=ours, flow_run_filter=waiting):
            if run.deployment_id and (deployment := client.read_deployment(run.deployment_id).name) not in run.tags:
                name = listed_as(deployment, as_typed(run.parameters))
                client.update_flow_run(run.id, name=name, tags=[*run.tags, deployment])
