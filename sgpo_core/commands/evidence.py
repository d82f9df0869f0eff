"""What an estimate can learn of the model and the problems without weights or downloads, and what it assumes."""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from sgpo_core.config.data import ProblemSource, TrainSource
from sgpo_core.config.reward import RULE_VERIFIERS
from sgpo_core.config.settings import Settings
from sgpo_core.curriculum.difficulty import REQUIRED
from sgpo_core.errors import InputError, SgpoError
from sgpo_core.estimate.configs import find_config
from sgpo_core.estimate.published import PROBLEMS
from sgpo_core.estimate.workload import Evidence, assumed_answer_tokens, assumed_table
from sgpo_core.problems import Needs, ProblemSet, benchmarks_by_name, load_problems, source_name, with_prompts
from sgpo_core.problems.sources.files import is_hub_name
from sgpo_core.rewards.code.grader import with_tests
from sgpo_core.stages.dag import Pipeline
from sgpo_core.stages.given_table import read_table
from sgpo_core.stages.grades import read_difficulty, read_grades
from sgpo_core.stages.model_source import ModelSource
from sgpo_core.stages.subset import Problems

# Assumed for a data set on the hub, which an estimate never downloads.
_HUB_TRAIN, _HUB_BENCHMARK, _HUB_PROMPT_TOKENS = 10_000, 100, 150
# Assumed without a tokenizer.
_CHARACTERS_PER_TOKEN, _CHAT_TOKENS = 3.5, 16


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


def gather_evidence(pipeline: Pipeline, model: ModelOutline, answer_tokens: int | None, notes: list[str]) -> Evidence:
    settings, store = pipeline.settings, pipeline.workspace.store
    # Keys need the model's files and the data's revision. Where those are out of reach, nothing is found.
    with pipeline.workspace.opened(None):
        for look in (pipeline.profile, pipeline.plan) if store.keys("problems") else ():
            with suppress(SgpoError):
                look()
    benchmarks = [
        _size(settings, model, source, pipeline.benchmarks.get(name), settings.eval.limit, _HUB_BENCHMARK, notes)[:2]
        for name, source in benchmarks_by_name(settings.data).items()
    ]
    if settings.environment.has_episodes:
        notes.append(
            "The estimate takes an episode for one answer, so it leaves out further prompts and the tools' time."
        )
    sources = settings.data.train_sources()
    if any(source.weight != 1 for source in sources):
        notes.append("The sources' weights are left out: each problem counts once in an epoch.")
    if pipeline.profiles and not settings.plan.table and (profile := pipeline.profiles[0]).found:
        table, overlap = read_difficulty(profile), pipeline.outcomes.get("problems-overlap")
        answers = read_grades(profile).select("problem_id", "tokens")
        read = "Buckets" if answer_tokens else "Buckets and lengths"
        notes.append(f"{read} are those of the cached profile of {len(table):,} problems.")
        left_out = overlap.facts["problem_ids"] if overlap and overlap.found else ()
        return Evidence(table, answers, benchmarks, tuple(left_out))
    sizes = [
        _size(settings, model, source, pipeline.train_problems, settings.data.limit, _HUB_TRAIN, notes)
        for source in sources
    ]
    count, longest = sum(own.problems for own in sizes), max(own.longest_prompt for own in sizes)
    prompt = sum(own.problems / count * own.mean_prompt for own in sizes)
    if settings.plan.table:
        table = read_table(Path(settings.plan.table).expanduser()).select(REQUIRED).head(count)
        notes.append("Buckets are those of plan.table. The lengths of the answers are assumed.")
        return Evidence(table.with_columns(prompt_tokens=prompt), None, benchmarks, longest_prompt=longest)
    length = answer_tokens or assumed_answer_tokens(settings.sampling.max_tokens)
    notes.append(
        f"No profile is cached. {count:,} problems are assumed to be as hard as in the paper's 7B profile, with "
        f"{prompt:.0f} tokens a prompt and {length:,.0f} an answer "
        "on average. `sgpo profile` finds the real figures."
    )
    return Evidence(assumed_table(count, prompt), None, benchmarks, longest_prompt=longest)


class _Size(NamedTuple):
    problems: int
    mean_prompt: float
    longest_prompt: float


def _size(
    settings: Settings,
    model: ModelOutline,
    source: ProblemSource,
    stored: Problems | None,
    limit: int | None,
    unknown: int,
    notes: list[str],
) -> _Size:
    if stored and all(part.found for part in stored.parts):
        lengths = stored.frame.filter(source=source_name(source))["prompt_ids"].list.len()
        return _Size(len(lengths), float(lengths.sum()) / len(lengths), max(lengths))
    if is_hub_name(source.path):
        known = PROBLEMS.get(source.path.partition("@")[0])
        count, prompt, longest = known or limit or unknown, float(_HUB_PROMPT_TOKENS), _HUB_PROMPT_TOKENS
        if not known:
            notes.append(f"{source_name(source)} is not downloaded for an estimate: {count:,} problems are assumed.")
    else:
        verifier, is_the_row = settings.verifier_for(source), bool(settings.environment.factory)
        gold = verifier.verifier in RULE_VERIFIERS and not is_the_row
        needs = Needs(settings.prompt_for(source), gold, whole_rows=is_the_row, is_the_row=is_the_row)
        needs = with_tests(needs, verifier) if verifier.verifier == "code" else needs
        read = load_problems(source, settings.data.seed, lambda golds: [True] * len(golds), None, needs)
        lengths = model.prompt_tokens(settings, source, read)
        count, prompt, longest = len(lengths), float(lengths.sum()) / len(lengths), max(lengths)
    most = settings.data.max_prompt_tokens or longest
    return _Size(min(count, limit or count), min(prompt, most), min(longest, most))
