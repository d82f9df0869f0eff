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
from sgpo_core.estimate.drafting import DraftGains
from sgpo_core.estimate.evidence import Measurement, Stored
from sgpo_core.pipeline.engines import working
from sgpo_core.pipeline.reading import read_benchmarks, read_problems
from sgpo_core.pipeline.run import up_to_plan, up_to_profile
from sgpo_core.pipeline.setup import Setup
from sgpo_core.problems import ProblemSet, with_prompts
from sgpo_core.rollout.drafts import split_newest
from sgpo_core.stages.cache import Cache
from sgpo_core.stages.given_table import GivenTable
from sgpo_core.stages.grades import GRADES, read_difficulty
from sgpo_core.stages.log import Silent
from sgpo_core.stages.made import Made
from sgpo_core.stages.model_source import ModelSource
from sgpo_core.stages.overlap import left_out
from sgpo_core.stages.shards import Shards
from sgpo_core.stages.shelf import Shelf
from sgpo_core.stages.stored_answers import answers_in
from sgpo_core.stages.subset import Subset
from sgpo_core.store.records import read_records
from sgpo_core.store.store import Store

# Assumed without a tokenizer.
_CHARACTERS_PER_TOKEN, _CHAT_TOKENS = 3.5, 16
_REPLAYED_PROBLEMS, _REPLAYED_TOKENS = 16, 2048
# By a stage's part and policy. Training's answers are the best guide to another run's.
_MEASURED = {"training steps": ("train", None), "profile": ("profile", None), "evaluations": ("evaluate", "base")}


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


def look_up_stored(setup: Setup, store: Store) -> Stored:
    settings, shelf = setup.settings, Shelf(store)
    stored = Stored(list(_measurements(store, settings.model)))
    with working(setup, shelf, Silent()) as workers:
        cache, own_profile = (Cache(shelf, workers, Silent()) for _ in range(2))
        # Keys need the model's files and the data's revision. Where those are out of reach, nothing is found.
        with suppress(SgpoError):
            if store.keys("problems"):
                up_to_profile(setup, cache)
                stored.problems = _prompts(read_problems(setup, cache))
                stored.benchmarks = {name: _prompts(own) for name, own in read_benchmarks(setup, cache).items()}
                up_to_plan(setup, cache)
                # The strategy's own profile may cover only some of the problems.
                up_to_plan(setup, own_profile)
    found = {own.kind: own for own in cache.made.values() if own.found}
    if settings.plan.table:
        stored.table = GivenTable(Path(settings.plan.table).expanduser()).read().select(REQUIRED)
    elif profile := found.get("profile"):
        stored.table, stored.samples = read_difficulty(profile), profile.table(GRADES).select("problem_id", "tokens")
        stored.left_out = tuple(left_out(found.get("overlap")))
    samples = (
        own for each in (cache, own_profile) for own in each.made.values() if own.kind == "samples" and own.found
    )
    if settings.resources.draft_tokens != 0:
        stored.draft_gains = next(map(_draft_gains, samples), None)
    return stored


def _draft_gains(samples: Made) -> DraftGains | None:
    """Of the first few problems' answers, since a replay takes as long as drafting does."""
    first = Shards.of(samples, ()).shards[0]
    keys = first.facts["prompt_keys"][:_REPLAYED_PROBLEMS]
    answers = answers_in(Shards([first], set(keys)), pl.DataFrame({"prompt_key": keys, "problem_id": keys}))
    pairs = [split_newest(own) for own in answers.by_problem.values() if own]
    return DraftGains.replayed((answer[:_REPLAYED_TOKENS], others) for answer, others in pairs) if pairs else None


def _prompts(problems: Subset) -> pl.DataFrame | None:
    is_stored = all(part.made.found for part in problems.parts)
    return problems.frame.select("source", tokens=pl.col("prompt_ids").list.len()) if is_stored else None


def _measurements(store: Store, model: str) -> Iterator[Measurement]:
    """Newest first."""
    for record in reversed(read_records(store)[0]):
        for part, role in _MEASURED.items() if record.settings.get("model") == model else ():
            found = (store.find(*own.artifact.split("/")) for own in record.stages if (own.part, own.policy) == role)
            costs = [artifact.facts["cost"] for artifact in found if artifact and "cost" in artifact.facts]
            if rollouts := sum(cost["rollouts"] for cost in costs):
                mean = sum(cost["tokens"] for cost in costs) / rollouts
                with suppress(ValidationError, SgpoError):
                    yield Measurement(part, Settings.model_validate(record.settings), mean, part == "evaluations")
