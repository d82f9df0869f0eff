"""The flows' parameters: their help in Prefect's forms, and the Python objects that they take beside text."""

from collections.abc import Callable, Mapping
from functools import wraps
from inspect import signature
from pathlib import Path, PurePath
from typing import Any

from prefect import Flow
from prefect.futures import PrefectFuture

from sgpo.flows.listing import as_typed, listed_as
from sgpo.tasks.attempts import attempt
from sgpo.tasks.cancelling import cancellable
from sgpo.tasks.labels import label, scrub_secrets
from sgpo_core.commands.python_values import overrides_from
from sgpo_core.store.migrations import open_store

_HELP = {
    "recipe": "A built-in recipe, such as quickstart, or a TOML file. Without one it runs the demo.",
    "model": "A folder, a finished run or a hub name, in place of the recipe's model.",
    "train_data": "A problem file or a data set, in place of the recipe's.",
    "reward": "The verifier, such as math or file.py:name, in place of the recipe's.",
    "alpha": "How often unsolved problems are retried, from 0 to 1.",
    "store": "The folder that holds the runs and all that they cache.",
    "overrides": 'Any other settings, as in ["train.lr=1e-5"].',
    "name": "What the run is listed as. Without one it is listed by its recipe and what differs from that.",
    "redo": "A stage to make again, with what follows from it, such as profile, plan, train or evaluate.",
    "from_run": "A run whose weights and optimizer state to go on from. Without a recipe, its settings apply.",
    "table": "A file with problem_id, successes and samples, to plan from in place of the profile.",
    "run": "A finished run's name as it is listed, or its id, in place of the recipe.",
    "checkpoint": "The run's last weights, or those that scored best along the way.",
    "untrained": "Score only the model, as it is, with no profile and no training.",
    "student": "The model to teach, as a folder, a finished run or a hub name. By default it is the untrained model.",
    "tuned": "A folder, a finished run or a hub name. By default it is the recipe's final model.",
    "runs": 'Finished runs as they are listed, as in ["first", "faster"]. Nothing is then trained.',
    "strategies": "Values of plan.strategy, such as dapo,online. The first is the baseline.",
    "seeds": "How many seeds each variant runs with.",
    "sweeps": 'Settings to vary, as in ["plan.alpha=0,0.25"].',
    "target": "The avg@k whose cost is reported. By default it is the baseline's final score.",
}


class SgpoFlow(Flow[..., dict[str, Any]]):
    """Prefect would copy a caller's rows into its database, so they go into the store before it sees them."""

    def __call__(self, *arguments: Any, return_state: bool = False, wait_for: Any = None, **keywords: Any) -> Any:
        parameters = _as_text(signature(self.fn).bind(*arguments, **keywords).arguments)
        call: Callable[..., Any] = super().__call__
        return call(**parameters, return_state=return_state, wait_for=wait_for)

    def with_options(self, **options: Any) -> "Flow[..., dict[str, Any]]":
        (copy := super().with_options(**options)).__class__ = type(self)
        return copy


def sgpo_flow(function: Callable[..., dict[str, Any]]) -> SgpoFlow:
    deployment = function.__name__.replace("_", "-")

    @wraps(function)
    def run(*arguments: Any, **keywords: Any) -> dict[str, Any]:
        scrub_secrets()
        parameters = as_typed(signature(function).bind(*arguments, **keywords).arguments)
        label(listed_as(deployment, parameters), deployment)
        with attempt():
            return function(**parameters)

    # Prefect reads a form's help from the docstring.
    lines = (f"    {name}: {_HELP[name]}" for name in signature(function).parameters)
    run.__doc__ = "\n".join([f"{function.__doc__}\n\nArgs:", *lines])
    # Prefect addresses a deployment as FLOW/DEPLOYMENT, so all of them share the flow's name.
    return SgpoFlow(cancellable(run), name="sgpo", description=function.__doc__, persist_result=False)


def _as_text(given: Mapping[str, Any]) -> dict[str, Any]:
    def is_object(value: Any) -> bool:
        return not (value is None or isinstance(value, str | PrefectFuture))

    parameters: dict[str, Any] = {name: str(own) if isinstance(own, PurePath) else own for name, own in given.items()}
    tables = [parameters.pop("overrides")] if isinstance(parameters.get("overrides"), Mapping) else []
    if is_object(parameters.get("train_data")):
        tables.append({"data.train": parameters.pop("train_data")})
    if is_object(parameters.get("reward")):
        verifier, *added = (
            reward if isinstance(reward := parameters.pop("reward"), list | tuple) and reward else [reward]
        )
        tables.append({"reward.verifier": verifier} | ({"reward.functions": added} if added else {}))
    if tables:
        store = open_store(Path(parameters.get("store", "artifacts")))
        converted = [override for table in tables for override in overrides_from(table, store)]
        parameters["overrides"] = [*(parameters.get("overrides") or ()), *converted]
    return parameters
