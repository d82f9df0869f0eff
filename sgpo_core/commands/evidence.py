"""What an estimate learns from a model's small files and from the store, with no weights and no downloads."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import polars as pl
from pydantic import ValidationError

from sgpo_core.config.data import ProblemSource, TrainSource
from sgpo_core.config.settings import Settings
from sgpo_core.curriculum.difficulty import REQUIRED
from sgpo_core.errors import InputError, SgpoError
from sgpo_core.estimate.configs import find_config
from sgpo_core.estimate.evidence import Measurement, Stored
from sgpo_core.problems import ProblemSet, with_prompts
from sgpo_core.stages.dag import Pipeline
from sgpo_core.stages.given_table import read_table
from sgpo_core.stages.grades import read_difficulty, read_grades
from sgpo_core.stages.model_source import ModelSource
from sgpo_core.stages.subset import Problems
from sgpo_core.store.runs import run_records
from sgpo_core.store.store import Store

# Assumed without a tokenizer.
_CHARACTERS_PER_TOKEN, _CHAT_TOKENS = 3.5, 16
# How their stages' names begin. Training's answers are the best guide to another run's.
_MEASURED_PARTS = {"training steps": "train-epoch", "profile": "profile-samples", "evaluations": "evaluate-base"}


@dataclass(frozen=True)
class ModelOutline(ModelSource):
    """A model as its config.json describes it, so that a run's own checks need no weights."""

    given: dict[str, Any] = field(default_factory=dict)
    has_tokenizer: bool = False

    @classmethod
    def find(cls, name: str, trust_remote_code: bool) -> "ModelOutline":
        config, folder = find_config(name)
        has_tokenizer = bool(folder and any(folder.glob("tokenizer*")))
        return cls(name, folder or Path(), "", trust_remote_code, given=config, has_tokenizer=has_tokenizer)

    @cached_property
    def config(self) -> dict[str, Any]:
        return self.given

    def room_for(self, settings: Settings, benchmark: bool) -> int:
        """The longest prompt that a run would keep."""
        setting = "eval.max_tokens" if benchmark and settings.eval.max_tokens else "sampling.max_tokens"
        max_tokens = settings.eval_max_tokens if benchmark else settings.sampling.max_tokens
        return self.prompt_room(max_tokens, setting, settings.data.max_prompt_tokens)

    def prompt_tokens(self, settings: Settings, source: ProblemSource, read: ProblemSet) -> pl.Series:
        """Of the prompts that a run would keep. Without a tokenizer they are guessed from the characters."""
        prompt = settings.prompt_for(source)
        room = self.room_for(settings, benchmark=not isinstance(source, TrainSource) or source.is_holdout)
        if not self.has_tokenizer:
            around = len(("" if prompt.columns else prompt.template.replace("{problem}", "")) + (prompt.system or ""))
            guessed = (read.problems["problem"].str.len_chars() + around) / _CHARACTERS_PER_TOKEN + _CHAT_TOKENS
            return guessed.clip(upper_bound=room)
        try:
            return with_prompts(read, self.tokenizer, prompt, room).problems["prompt_ids"].list.len()
        except InputError as error:
            raise InputError(f"{source.path}: {error} The context is {self.context} tokens.") from None


def look_up_stored(pipeline: Pipeline) -> Stored:
    settings, store = pipeline.settings, pipeline.workspace.store
    # Keys need the model's files and the data's revision. Where those are out of reach, nothing is found.
    with pipeline.workspace.opened(None):
        for look in (pipeline.profile, pipeline.plan) if store.keys("problems") else ():
            with suppress(SgpoError):
                look()
    stored = Stored(list(_measurements(store, settings.model)), _prompts(pipeline.train_problems))
    stored.benchmarks = {name: _prompts(problems) for name, problems in pipeline.benchmarks.items()}
    if settings.plan.table:
        stored.table = read_table(Path(settings.plan.table).expanduser()).select(REQUIRED)
    elif pipeline.profiles and (profile := pipeline.profiles[0]).found:
        stored.table, stored.samples = read_difficulty(profile), read_grades(profile).select("problem_id", "tokens")
        if (overlap := pipeline.outcomes.get("problems-overlap")) and overlap.found:
            stored.left_out = tuple(overlap.facts["problem_ids"])
    return stored


def _prompts(problems: Problems | None) -> pl.DataFrame | None:
    is_stored = problems and all(part.found for part in problems.parts)
    return problems.frame.select("source", tokens=pl.col("prompt_ids").list.len()) if problems and is_stored else None


def _measurements(store: Store, model: str) -> Iterator[Measurement]:
    """Newest first."""
    for record in sorted(run_records(store), key=lambda record: -record.started):
        for part, prefix in _MEASURED_PARTS.items() if record.settings.get("model") == model else ():
            found = (store.find(*own.split("/")) for name, own in record.stages.items() if name.startswith(prefix))
            costs = [artifact.facts["cost"] for artifact in found if artifact and "cost" in artifact.facts]
            if rollouts := sum(cost["rollouts"] for cost in costs):
                mean = sum(cost["tokens"] for cost in costs) / rollouts
                with suppress(ValidationError, SgpoError):
                    yield Measurement(part, Settings.model_validate(record.settings), mean, part == "evaluations")
