"""What a run made, read from its artifacts alone. So it needs neither the run's data, nor its verifier, nor its model.

A stage's name says what part it had in the run. Those names are public, and the same in every release.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import polars as pl

from sgpo_core.config.settings import Settings
from sgpo_core.cost.ledger import Cost
from sgpo_core.evaluation.scores import score
from sgpo_core.problems import training_by_name
from sgpo_core.stages.grades import read_grades
from sgpo_core.stages.no_signal import why_no_signal
from sgpo_core.stages.shards import read_samples, shards_of
from sgpo_core.stages.step_log import STEPS
from sgpo_core.stages.subset import all_problems
from sgpo_core.stages.workspace import Workspace
from sgpo_core.store.artifact import Artifact

_EVALUATION = re.compile(r"evaluate-(?P<policy>base|final|step)(?P<step>\d*)-(?P<benchmark>.+)", re.DOTALL)


@dataclass(frozen=True)
class Stored:
    name: str
    artifact: Artifact

    @property
    def key(self) -> str:
        return self.artifact.manifest.key

    @property
    def facts(self) -> dict[str, Any]:
        return self.artifact.facts

    @property
    def cost(self) -> Cost:
        return Cost(**self.facts["cost"])

    @property
    def epoch(self) -> int:
        return int(found[1]) if (found := re.match(r"\w+-epoch(\d+)", self.name)) else 1

    def row(self) -> dict[str, Any]:
        return {"name": self.name, "key": self.key, "cached": True, "path": str(self.artifact.path), "seconds": 0.0}


@dataclass(frozen=True)
class Evaluation(Stored):
    samples: Stored
    benchmark: str
    policy: str
    step: int | None

    @cached_property
    def score(self) -> dict[str, Any]:
        return {"benchmark": self.benchmark, "policy": self.policy, "step": self.step} | score(read_grades(self))


class Results:
    def __init__(self, settings: Settings, workspace: Workspace, artifacts: Mapping[str, Artifact]) -> None:
        self.settings, self.workspace = settings, workspace
        self.stages = {name: Stored(name, artifact) for name, artifact in artifacts.items()}
        self.table = self.stages.get("profile-table")
        self.profile_samples = self._all("samples", "profile")
        self.plans = sorted(self._all("plan", "plan"), key=lambda plan: plan.epoch)
        self.phases = sorted(
            self._all("phase", "train-epoch"), key=lambda own: (own.facts["first_step"], own.facts["last_step"])
        )
        self.supervised = {own.name.rpartition("-")[2]: own for own in self._all("phase", "train-sft-")}
        """By "before" or "after"."""

    @cached_property
    def evaluations(self) -> list[Evaluation]:
        found = []
        for own in self._all("evaluation", "evaluate"):
            if (parts := _EVALUATION.fullmatch(own.name)) and (samples := self.stages.get(f"{own.name}-samples")):
                last = self.phases[-1].facts["last_step"] if self.phases else None
                step = last if parts["policy"] == "final" else int(parts["step"] or 0)
                found.append(Evaluation(own.name, own.artifact, samples, parts["benchmark"], parts["policy"], step))
        return found

    @cached_property
    def before_and_after(self) -> dict[str, tuple[Evaluation, Evaluation]]:
        """For each benchmark on which both the base and the final model were scored."""
        base, final = (
            {own.benchmark: own for own in self.evaluations if own.policy == name} for name in ("base", "final")
        )
        return {name: (own, final[name]) for name, own in base.items() if name in final}

    @cached_property
    def steps(self) -> pl.DataFrame:
        logs = {phase.name: pl.read_parquet(phase.artifact.path / STEPS, glob=False) for phase in self.phases}
        return pl.concat((log.with_columns(phase=pl.lit(name)) for name, log in logs.items()), how="diagonal_relaxed")

    @property
    def no_signal(self) -> str | None:
        why = why_no_signal(self.steps, self.settings.train, self.settings.reward)
        return why and f"No group had a learning signal, so the model has learned nothing: {why}"

    @property
    def last(self) -> Stored:
        """The stage that gave the final weights."""
        return self.supervised.get("after") or self.phases[-1]

    @property
    def shown(self) -> list[Stored]:
        """In the report."""
        return [
            *self._all("profile", "profile"),
            *self.plans,
            *self.phases,
            *self.supervised.values(),
            *self.evaluations,
        ]

    @cached_property
    def sources(self) -> dict[str, Stored]:
        """The stages that read the training problems."""
        names = training_by_name(self.settings.data)
        return {name: self.stages[f"problems-train-{name}" if len(names) > 1 else "problems-train"] for name in names}

    @cached_property
    def problems(self) -> pl.DataFrame:
        """All that were read for training, whatever the limit."""
        return all_problems(self.sources)

    def benchmark(self, name: str) -> pl.DataFrame:
        """Its problems. Under several controllers, a benchmark's name has theirs after its own."""
        stages = (own for own in self.stages.values() if f"problems-eval-{name}-".startswith(f"{own.name}-"))
        return all_problems({name: max(stages, key=lambda own: len(own.name))})

    def texts(self, evaluation: Evaluation, problems: pl.DataFrame) -> pl.DataFrame:
        """The `problem_id`, `index` and `text` of their samples. An episode's text is its transcript."""
        manifest, columns = evaluation.samples.artifact.manifest, ["problem_id", "index", "text"]
        columns += ["episode"] if "environment" in manifest.settings else []
        shards = shards_of(self.workspace, manifest, needs_tokens=False)
        texts = pl.concat(part for _, part in read_samples(shards, problems["prompt_key"], columns))
        return (
            texts.select(*columns[:2], text=pl.col("episode").str.json_path_match("$.transcript"))
            if columns[3:]
            else texts
        )

    def _all(self, kind: str, prefix: str) -> list[Stored]:
        return [
            own for own in self.stages.values() if own.artifact.manifest.kind == kind and own.name.startswith(prefix)
        ]
