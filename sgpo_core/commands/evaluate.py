"""Scores a model that this command did not train: any model as it is, or an earlier run's."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sgpo_core.commands.checks import check_before_work
from sgpo_core.commands.runs import Run
from sgpo_core.commands.summary import summary_of
from sgpo_core.errors import InputError
from sgpo_core.stages.dag import Pipeline
from sgpo_core.stages.policy import Policy
from sgpo_core.stages.results import Results, Stored
from sgpo_core.stages.saved_models import whole_model
from sgpo_core.training.options import ADAPTER


@dataclass(frozen=True, eq=False)
class StoredWeights(Policy):
    """They have the key that they had in their run, so its samples are found again."""

    stage: Stored
    under_adapter: Policy

    @property
    def key(self) -> str:
        return self.stage.key

    def folder(self) -> str:
        if not (weights := self.workspace.find("weights", self.key)):
            raise InputError(f"The store no longer has the weights of {self.stage.name}, weights/{self.key}.")
        return str(whole_model(self.workspace, weights))

    def files(self) -> tuple[str, str | None]:
        adapter = Path(self.folder(), ADAPTER)
        if adapter.is_dir() and type(self.under_adapter) is Policy:
            return self.under_adapter.files()[0], str(adapter)
        return self.folder(), None


def evaluate_model(pipeline: Pipeline) -> dict[str, Any]:
    with pipeline.workspace.opened("evaluate"):
        _prepare(pipeline)
        benchmarks = ", ".join(pipeline.benchmarks)
        pipeline.workspace.events.say(f"Scoring on {benchmarks}, with the prompt and the limits of the recipe.")
        pipeline.score("base", 0, pipeline.specs.base())
        return summary_of(pipeline.results()) | {"stages": [own.row() for own in pipeline.outcomes.values()]}


def evaluate_run(pipeline: Pipeline, run: Run) -> dict[str, Any]:
    """The pipeline has the run's settings, with any changes. Its verifier and benchmarks are read as they are now."""
    workspace = pipeline.workspace
    for section in ("seed", "profile", "plan", "train", "sft"):
        if getattr(pipeline.settings, section) != getattr(run.settings, section):
            raise InputError(f"The run {run.title} is trained already, so its `{section}` cannot be changed.")
    with run.opened("check", workspace.events) as trained, workspace.opened("evaluate"):
        _prepare(pipeline)
        start = base = pipeline.specs.base()
        if next(iter(trained.sources.values())).artifact.manifest.inputs["model"] != base.key:
            raise InputError(f"The model {base.model.name} is not the one that the run {run.title} began with.")
        if warm := trained.supervised.get("before"):
            start = StoredWeights(workspace, base.model, warm, base)
        final = StoredWeights(workspace, base.model, trained.last, start)
        final = replace(final, under_adapter=final) if "after" in trained.supervised else final
        model = final.folder()
        pipeline.score("base", 0, start)
        pipeline.score("final", trained.phases[-1].facts["last_step"], final)
        earlier = {
            name: own for name, own in run.artifacts.items() if not name.startswith(("evaluate", "problems-eval"))
        }
        scored = {name: own.artifact for name, own in pipeline.outcomes.items()}
        result = summary_of(Results(run.settings, workspace, earlier | scored))
        return result | {"stages": [own.row() for own in pipeline.outcomes.values()], "model": model}


def _prepare(pipeline: Pipeline) -> None:
    if not pipeline.settings.data.eval:
        raise InputError("There is no benchmark to score on. Set data.eval.")
    check_before_work(pipeline, trains=False)
    pipeline.read_benchmarks()
