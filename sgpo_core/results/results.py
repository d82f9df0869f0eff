"""A run's stages, sorted by what they were for."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import polars as pl

from sgpo_core.config.settings import Settings
from sgpo_core.cost.ledger import Cost
from sgpo_core.stages.grades import GRADES, read_score
from sgpo_core.stages.made import Made
from sgpo_core.stages.model_source import find_model
from sgpo_core.stages.no_signal import why_no_signal
from sgpo_core.stages.pairs import PAIRS
from sgpo_core.stages.plan import PLAN
from sgpo_core.stages.problems import PROBLEMS
from sgpo_core.stages.shards import Shards
from sgpo_core.stages.shelf import Shelf
from sgpo_core.stages.states import step_key
from sgpo_core.stages.step_log import STEPS
from sgpo_core.stages.subset import all_problems
from sgpo_core.stages.weights import stored_model
from sgpo_core.store.records import Part
from sgpo_core.store.upkeep import training_behind


@dataclass(frozen=True, eq=False)
class Evaluation:
    scored: Made
    samples: Made

    @property
    def policy(self) -> str:
        return str(self.scored.role.policy)

    @property
    def grades(self) -> pl.DataFrame:
        return self.scored.table(GRADES)

    @cached_property
    def score(self) -> dict[str, Any]:
        return read_score(self.scored)


class Results:
    def __init__(
        self, settings: Settings, stages: Iterable[Made], shelf: Shelf, title: str = "", spent: Mapping[str, Cost] = {}
    ) -> None:
        """`spent` is what this command computed itself, by part."""
        self.settings, self.shelf, self.title, self.spent = settings, shelf, title, spent
        self.stages = [stage for stage in stages if stage.found]
        self.visits = next(iter(self.of("train", "profile")), None)
        """The difficulty table as training left it."""
        self.table = next(iter(self.of("profile", "profile")), self.visits)
        self.profile_samples, self.plans = self.of("profile", "samples"), self.of("plan", "plan")
        self.phases = [own for own in self.of("train", "phase") if not own.role.policy]
        self.supervised = {own.role.policy: own for own in self.of("train", "phase") if own.role.policy}
        """By before, after or student."""

    def of(self, part: Part, kind: str) -> list[Made]:
        """In the order of the run."""
        return [own for own in self.stages if (own.role.part, own.kind) == (part, kind)]

    @cached_property
    def evaluations(self) -> list[Evaluation]:
        def place(stage: Made) -> tuple[object, ...]:
            return stage.role.benchmark, stage.role.policy, stage.role.step

        samples = {place(own): own for own in self.of("evaluate", "samples")}
        return [
            Evaluation(own, samples[place(own)]) for own in self.of("evaluate", "evaluation") if place(own) in samples
        ]

    def scored(self, policy: str, step: int | None = None) -> dict[str, Evaluation]:
        """By benchmark."""
        own = (own for own in self.evaluations if own.policy == policy and step in (None, own.scored.role.step))
        return {str(each.scored.role.benchmark): each for each in own}

    @cached_property
    def before_and_after(self) -> dict[str, tuple[Evaluation, Evaluation]]:
        """For each benchmark on which both the base and the trained model were scored."""
        final = self.scored("final") or self.scored("best")
        return {name: (own, final[name]) for name, own in self.scored("base").items() if name in final}

    @cached_property
    def steps(self) -> pl.DataFrame:
        logs = (phase.table(STEPS).with_columns(phase=pl.lit(phase.role.name)) for phase in self.phases)
        return pl.concat(logs, how="diagonal_relaxed")

    @property
    def no_signal(self) -> str | None:
        why = why_no_signal(self.steps, self.settings.train, self.settings.reward)
        return why and f"No group had a learning signal, so the model has learned nothing: {why}"

    @property
    def last(self) -> Made:
        """The stage that gave the final weights."""
        return self.supervised.get("after") or self.phases[-1]

    @property
    def sources(self) -> list[Made]:
        """The stages that read the training problems."""
        return [own for own in self.of("problems", "problems") if not own.role.benchmark]

    @property
    def base_identity(self) -> str:
        return str(self.sources[0].artifact.manifest.inputs["model"])

    @property
    def files(self) -> dict[str, str]:
        """Digests of the user's files, which may have been edited between two runs with the same settings."""
        verifiers = self.phases[-1].artifact.manifest.settings["problems"]["verifier"]
        code = (own.get("source", "") for own in (verifiers if isinstance(verifiers, list) else [verifiers]))
        data = (own.artifact.manifest.inputs["data"] for own in self.sources)
        named = {"the verifier's source": code, "the training data": data}
        return {name: " ".join(own[:8] for own in digests) for name, digests in named.items()}

    def model(self, made: Made) -> Path:
        """The folder of the weights that this stage gave."""
        trusted = self.settings.trust_remote_code
        return stored_model(self.shelf, made, lambda: find_model(self.settings.model, trusted), trusted)

    def weights_at(self, step: int) -> Made:
        phase = next(phase for phase in self.phases if step <= phase.facts["last_step"])
        if phase is self.last and step == phase.facts["last_step"]:
            return phase
        return replace(phase, key=step_key(phase.identity().partition("-")[0], step))

    @cached_property
    def trained_on(self) -> pl.DataFrame:
        """The `problem_id` and `problem` of all in its plans and pairs, and in those of runs that it continues."""
        earlier = training_behind(self.shelf.store, self.settings.continues)

        def tables(kind: str, file: str) -> list[pl.DataFrame]:
            return [pl.read_parquet(own.path / file, glob=False) for own in earlier if own.manifest.kind == kind]

        plans = (*(plan.table(PLAN) for plan in self.plans), *tables("plan", PLAN))
        planned = pl.concat(plan.select("problem_id") for plan in plans)
        parts = [
            own.join(planned, on="problem_id", how="semi") for own in (self.problems, *tables("problems", PROBLEMS))
        ]
        parts += [*(pairs.table(PAIRS) for pairs in self.of("problems", "pairs")), *tables("pairs", PAIRS)]
        return pl.concat(part.select("problem_id", "problem") for part in parts).unique(maintain_order=True)

    @cached_property
    def problems(self) -> pl.DataFrame:
        """All that were read for training, whatever the limit."""
        return all_problems(self.sources)

    def benchmark(self, evaluation: Made) -> pl.DataFrame:
        files = (own for own in self.of("problems", "problems") if own.role.benchmark)
        return all_problems([next(own for own in files if own.role.source == evaluation.role.source)])

    def texts(self, samples: Made, problems: pl.DataFrame) -> pl.DataFrame:
        """Their samples, without the token ids. An episode's text is its transcript."""
        found = (self.shelf.find("shard", key) for key in samples.facts["shards"])
        shards = Shards([*filter(None, found)], set(problems["prompt_key"]))
        episodes = ["episode"] if self.settings.environment.has_episodes else []
        kept = {"problem_id": pl.String, "index": pl.Int32, "finished": pl.Boolean, "tokens": pl.Int64}
        empty = pl.DataFrame(schema=kept | {"text": pl.String})
        parts = (part for _, part in shards.read(*empty.columns, *episodes))
        text = pl.coalesce(*(pl.col(own).str.json_path_match("$.transcript") for own in episodes), "text")
        return pl.concat([empty, *(part.select(*kept, text=text) for part in parts)])
