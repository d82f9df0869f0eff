"""A run or a profile as a small store of its own, which a colleague can open or import."""

from pathlib import Path

from sgpo_core.config.load import chosen
from sgpo_core.config.recipe_text import recipe_text
from sgpo_core.errors import InputError
from sgpo_core.results.results import Results
from sgpo_core.stages.made import Made
from sgpo_core.store.records import StageRecord
from sgpo_core.store.store import Store
from sgpo_core.store.transfer import copy_run
from sgpo_core.store.upkeep import named_in, training_behind

RECIPE = "recipe.toml"


def write_bundle(run: Results, folder: Path, only_profile: bool) -> None:
    """It has no optimizer state, and none of the user's own files."""
    stages = [own for own in run.stages if own.kind != "report"]
    if only_profile:
        if not run.profile_samples:
            raise InputError(f"This run has no profile, since {run.settings.plan.name} needs none.")
        stages = [own for own in stages if own.role.part in ("problems", "profile") and own.role.epoch == 1]
    claims = {name for stage in stages for name in _artifacts(run, stage)}
    claims |= set() if only_profile else _weights(run) | _built_on(run)
    described = {
        "command": "profile" if only_profile else "run",
        "settings": run.settings.model_dump(mode="json"),
        "stages": [StageRecord(**dict(own.role), artifact=own.artifact.name) for own in stages],
        "claims": sorted(claims),
    }
    record = run.shelf.lease.record
    state = {"status": "finished", "trains": not only_profile, "title": run.title}
    copy_run(run.shelf.store, Store(folder), record.model_copy(update=described | state))
    values = chosen(run.settings)
    # A recipe that leaves the benchmarks out gets others.
    values["data"] = values.get("data", {}) | run.settings.data.model_dump(mode="json", include={"eval"})
    heading = "The settings of this run. To run it again, point its paths to your copies of those files."
    (folder / RECIPE).write_text(recipe_text(values, {}, heading), encoding="utf-8")


def _artifacts(run: Results, stage: Made) -> list[str]:
    shards = [f"shard/{key}" for key in stage.facts["shards"]] if stage.kind == "samples" else []
    rollouts = [f"rollouts/{stage.identity().partition('-')[0]}-"] if stage.kind == "phase" else []
    return [stage.artifact.name, *shards, *rollouts]


def _weights(run: Results) -> set[str]:
    """The final ones, and those of any best step, warm start and instruction tuning that are stored."""
    steps = (run.weights_at(own.scored.role.step or 0) for own in run.evaluations if own.policy == "step")
    others = [own for own in (*steps, *run.supervised.values()) if run.shelf.find("weights", own.identity())]
    return {f"weights/{key}" for own in (run.last, *others) for key in (own.identity(), run.model(own).name)}


def _built_on(run: Results) -> set[str]:
    """The stored models that its settings name, and the run that it continues."""
    store, earlier = run.shelf.store, run.settings.continues
    models = {own for own in named_in(store, run.settings.model_dump(mode="json")) if not own.startswith("given/")}
    names = {*models, *(own.name for own in training_behind(store, earlier)), *[f"weights/{earlier}"] * bool(earlier)}
    return {name for name in names if run.shelf.find(*name.split("/"))}
