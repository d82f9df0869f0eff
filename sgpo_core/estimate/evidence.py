"""What is known about the problems and their answers, and what is assumed where nothing is."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl

from sgpo_core.config.data import ProblemSource
from sgpo_core.config.reward import RULE_VERIFIERS
from sgpo_core.config.settings import Settings
from sgpo_core.errors import InputError
from sgpo_core.estimate.drafting import DraftGains
from sgpo_core.estimate.lengths import Lengths
from sgpo_core.estimate.published import ANSWER_SHARE, DRAFT_GAINS, PROBLEMS, PROFILE
from sgpo_core.problems import Needs, ProblemSet, benchmarks_by_name, load_problems, source_name
from sgpo_core.problems.sources.files import is_hub_name
from sgpo_core.rewards.code.grader import with_tests

# Assumed for a data set on the hub, which an estimate never downloads.
_HUB_TRAIN, _HUB_BENCHMARK, _HUB_PROMPT_TOKENS = 10_000, 100, 150

PromptTokens = Callable[[Settings, ProblemSource, ProblemSet], pl.Series]


class Measurement(NamedTuple):
    """The mean length of the answers in one part of a run of the same model."""

    part: str
    settings: Settings
    mean: float
    is_held_out: bool


@dataclass
class Stored:
    measurements: list[Measurement]
    problems: pl.DataFrame | None = None
    """The source and the tokens of each prompt."""
    benchmarks: dict[str, pl.DataFrame | None] = field(default_factory=dict)
    table: pl.DataFrame | None = None
    """The profile's, or plan.table."""
    samples: pl.DataFrame | None = None
    """The problem_id and the tokens of each sample in the profile."""
    left_out: tuple[str, ...] = ()
    draft_gains: DraftGains | None = None
    """By a replay of those samples."""


class Answers(NamedTuple):
    lengths: Lengths
    source: str = "as given"
    is_certain: bool = True
    samples: pl.DataFrame | None = None

    def to(self, problems: pl.DataFrame) -> Lengths:
        own = None if self.samples is None else self.samples.join(problems, on="problem_id", how="semi")
        return self.lengths if own is None else Lengths.of(own["tokens"].to_list())


class Evidence(NamedTuple):
    table: pl.DataFrame
    """problem_id, successes, samples and prompt_tokens."""
    answers: Answers
    benchmark_prompts: tuple[float, ...] = ()
    left_out: tuple[str, ...] = ()
    draft_gains: DraftGains = DRAFT_GAINS


def gather_evidence(
    settings: Settings, stored: Stored, count: PromptTokens, answers: Answers, notes: list[str]
) -> Evidence:
    def prompts(source: ProblemSource, known: pl.DataFrame | None, limit: int | None, unknown: int) -> list[float]:
        if known is not None:
            tokens = known.filter(source=source_name(source))["tokens"]
        elif not is_hub_name(source.path):
            tokens = count(settings, source, _read(settings, source))
        else:
            if not (size := PROBLEMS.get(source.path.partition("@")[0])):
                notes.append(f"{source_name(source)} is not downloaded: {limit or unknown:,} problems are assumed.")
            longest = settings.data.max_prompt_tokens or _HUB_PROMPT_TOKENS
            tokens = pl.Series([min(_HUB_PROMPT_TOKENS, longest)] * (size or limit or unknown))
        return tokens.cast(pl.Float64).sample(min(len(tokens), limit or len(tokens)), seed=0).to_list()

    data, benchmarks = settings.data, list[float]()
    for name, source in benchmarks_by_name(data).items():
        benchmarks += prompts(source, stored.benchmarks.get(name), settings.eval.limit, _HUB_BENCHMARK)
    gains = stored.draft_gains or DRAFT_GAINS
    evidence = partial(Evidence, answers=answers, benchmark_prompts=tuple(benchmarks), draft_gains=gains)
    if stored.table is not None and stored.samples is not None:
        notes.append(f"The pass rates are those of the stored profile of {len(stored.table):,} problems.")
        return evidence(stored.table, left_out=stored.left_out)
    train = [own for each in data.train_sources() for own in prompts(each, stored.problems, data.limit, _HUB_TRAIN)]
    if stored.table is not None:
        notes.append("The pass rates are those of plan.table.")
        table = stored.table.head(len(train)).with_columns(prompt_tokens=pl.Series(train[: len(stored.table)]))
        return evidence(table)
    notes.append(
        f"No profile of all problems is cached. {len(train):,} problems are assumed to be as hard as in the paper's "
        f"7B profile, with {np.mean(train):.0f} tokens a prompt. `sgpo profile` measures the pass rates and the "
        "answers' lengths."
    )
    return evidence(assumed_table(train))


def expected_answers(settings: Settings, stored: Stored, given: float | None = None) -> Answers:
    limit = settings.sampling.max_tokens
    if given is not None:
        if not 1 <= given <= limit:
            raise InputError(f"--answer-tokens {given:g} must be between 1 and sampling.max_tokens = {limit}.")
        return Answers(Lengths.assumed(given, limit))
    if stored.samples is not None:
        lengths = Lengths.of(stored.samples["tokens"].to_list())
        return Answers(lengths, "measured in the stored profile", samples=stored.samples)
    found = []
    for part, earlier, mean, is_held_out in stored.measurements:
        old = earlier.eval_max_tokens if is_held_out else earlier.sampling.max_tokens
        alike = not is_held_out and (earlier.data.train, earlier.prompt) == (settings.data.train, settings.prompt)
        source = f"from a stored run's {part}{' of other problems' * (not alike)}"
        source += f", with a limit of {old:,}" * (old != limit)
        found.append(Answers(Lengths.assumed(mean, old).moved(old, limit), source, alike and old >= limit))
    guess = Answers(Lengths.assumed(ANSWER_SHARE * limit, limit), "a guess: half of sampling.max_tokens", False)
    return max([*found, guess], key=lambda own: own.is_certain)


def assumed_table(prompt_tokens: list[float]) -> pl.DataFrame:
    """With the shares of the paper's profile."""
    ends = np.rint(np.cumsum([0, *PROFILE]) * len(prompt_tokens) / sum(PROFILE)).astype(int)
    successes = np.repeat(np.arange(len(PROFILE)), np.diff(ends))
    table = pl.DataFrame({"successes": successes, "prompt_tokens": prompt_tokens})
    return table.with_columns(problem_id=pl.int_range(pl.len()).cast(pl.String), samples=len(PROFILE) - 1)


def _read(settings: Settings, source: ProblemSource) -> ProblemSet:
    verifier, is_the_row = settings.verifier_for(source), bool(settings.environment.factory)
    gold = verifier.verifier in RULE_VERIFIERS and not settings.environment.may_score
    needs = Needs(settings.prompt_for(source), gold, whole_rows=is_the_row, is_the_row=is_the_row)
    needs = with_tests(needs, verifier) if verifier.verifier == "code" else needs
    return load_problems(source, settings.data.seed, lambda golds: [True] * len(golds), None, needs)
