"""What a run must compute, whatever the hardware: its sampling passes and training phases."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import pairwise
from math import ceil, log2, prod

import numpy as np
import polars as pl

from sgpo_core.config.plan import PlanSettings
from sgpo_core.config.settings import Settings
from sgpo_core.config.strategies import smallest_group
from sgpo_core.estimate.architecture import Architecture
from sgpo_core.estimate.lengths import Lengths
from sgpo_core.estimate.published import ANSWER_TOKENS, PROFILE

Planner = Callable[[pl.DataFrame, PlanSettings], pl.DataFrame]
"""From a difficulty table to a plan's rows."""


@dataclass(frozen=True)
class Evidence:
    """All that is known, or else assumed, about the problems."""

    table: pl.DataFrame
    """problem_id, successes, samples and prompt_tokens."""
    answers: pl.DataFrame | None = None
    """problem_id and tokens of each sample, where a profile is cached."""
    benchmarks: list[tuple[int, float]] = field(default_factory=list)
    """Problems, and the mean tokens of a prompt."""
    left_out: tuple[str, ...] = ()
    answer_tokens: float | None = None
    """The mean length that the user expects. It goes before a profile's lengths."""
    longest_prompt: float = 0
    """In tokens, where the table has only the mean."""


@dataclass(frozen=True)
class BatchShape:
    prompts: float
    group: float
    prompt_tokens: float
    answers: Lengths

    @property
    def rollouts(self) -> float:
        return self.prompts * self.group

    @property
    def longest(self) -> float:
        """With its prompt."""
        return self.prompt_tokens + self.answers.longest(self.rollouts)

    @property
    def counts(self) -> tuple[float, float, float]:
        """Tokens, attention pairs and logits of a forward pass. A group's prompt is computed once."""
        prompt, fed = self.prompt_tokens, self.rollouts * (self.answers.mean - 1)
        pairs = self.prompts * prompt * (prompt + 1) / 2 + self.rollouts * self.answers.pairs(prompt)
        return self.prompts * prompt + fed, pairs, self.prompts + fed


@dataclass(frozen=True)
class PhaseShape:
    name: str
    steps: int
    sampled: BatchShape
    rounds: float
    """Batches sampled for a step: more than one for DAPO and top-ups, and none for supervised training."""
    trained: BatchShape
    """The part of a step's rollouts that has a gradient."""
    top_ups: float = 0
    """Those of its rounds that cannot start ahead, since they depend on the one before."""


@dataclass(frozen=True)
class Models:
    policy: Architecture
    critic: Architecture | None = None
    reference: bool = False
    lora_rank: int | None = None
    updates: int = 1
    mini_batches: int = 1

    @property
    def parameters(self) -> int:
        """Of all that the learner differentiates through."""
        return self.policy.parameters + (self.critic.parameters if self.critic else 0)

    @property
    def trained_parameters(self) -> int:
        frozen = self.policy.parameters - self.policy.adapter_parameters(self.lora_rank) if self.lora_rank else 0
        return self.parameters - frozen


@dataclass(frozen=True)
class Workload:
    models: Models
    profiles: tuple[BatchShape, ...]
    phases: tuple[PhaseShape, ...]
    evaluations: tuple[BatchShape, ...]
    context: float
    """The longest sequence that must fit."""

    @property
    def busiest(self) -> BatchShape:
        """What a step trains on, in the phase that trains on the most."""
        return max(self.phases, key=lambda phase: phase.steps * phase.trained.rollouts).trained


def assumed_table(problems: int, prompt_tokens: float) -> pl.DataFrame:
    """With the shares of the paper's profile."""
    ends = np.rint(np.cumsum([0, *PROFILE]) * problems / sum(PROFILE)).astype(int)
    table = pl.DataFrame({"successes": np.repeat(np.arange(len(PROFILE)), np.diff(ends))})
    problem_id = pl.int_range(pl.len()).cast(pl.String)
    return table.with_columns(problem_id=problem_id, samples=len(PROFILE) - 1, prompt_tokens=prompt_tokens)


def assumed_answer_tokens(limit: int) -> float:
    return max(1, min(ANSWER_TOKENS, 0.75 * limit))


def build_workload(settings: Settings, models: Models, evidence: Evidence, planner: Planner) -> Workload:
    table, plan, limit = evidence.table, settings.plan, settings.sampling.max_tokens
    assumed = Lengths.assumed(evidence.answer_tokens or assumed_answer_tokens(limit), limit)

    def batch(rows: pl.DataFrame, group: float) -> BatchShape:
        answers = assumed
        if evidence.answers is not None and not evidence.answer_tokens:
            answers = Lengths.of(evidence.answers.join(rows, on="problem_id", how="semi")["tokens"].to_list())
        return BatchShape(len(rows), group, float(rows["prompt_tokens"].sum()) / len(rows), answers)

    planned = planner(table.filter(~pl.col("problem_id").is_in(list(evidence.left_out))), plan)
    phases: list[PhaseShape] = []
    for rows in planned.join(table, on="problem_id", maintain_order="left").partition_by("epoch", "phase"):
        sizes = rows["group_size"].unique()
        name = f"epoch {rows['epoch'][0]}, " + (f"G = {sizes[0]}" if len(sizes) == 1 else "mixed G")
        phase = _phase(name, batch(rows, float(rows["group_size"].sum()) / len(rows)), rows, settings)
        if (room := (settings.train.max_steps or 2**62) - sum(earlier.steps for earlier in phases)) < phase.steps:
            # A phase that is cut short never reaches its small last batch.
            full = settings.train.batch_prompts / phase.sampled.prompts
            sampled, trained = (replace(b, prompts=b.prompts * full) for b in (phase.sampled, phase.trained))
            phase = replace(phase, steps=room, sampled=sampled, trained=trained)
        phases += [phase] if phase.steps else []

    whole, steps = batch(table, settings.profile.samples), sum(phase.steps for phase in phases)
    profiles = (whole,) * (plan.epochs if plan.reprofile else 1) if plan.profiles and not plan.table else ()
    answers = whole.answers.cut(settings.eval_max_tokens)
    # A policy's benchmarks share one queue.
    problems = sum(count for count, _ in evidence.benchmarks)
    prompts = sum(count * prompt for count, prompt in evidence.benchmarks)
    evaluations = (BatchShape(problems, settings.eval.samples, prompts / problems, answers),) if problems else ()
    policies = 2 + (steps // settings.eval.every if settings.eval.every else 0)
    context = max(evidence.longest_prompt, *table["prompt_tokens"]) + max(limit, settings.eval_max_tokens)
    return Workload(models, profiles, tuple(phases), evaluations * policies, context)


def supervised(uniform: Workload) -> Workload:
    """One given answer for each problem of a uniform run."""
    given = [(phase, replace(phase.sampled, group=1)) for phase in uniform.phases]
    phases = tuple(replace(phase, sampled=batch, rounds=0, trained=batch) for phase, batch in given)
    return replace(uniform, models=replace(uniform.models, reference=False, updates=1, mini_batches=1), phases=phases)


def _phase(name: str, whole: BatchShape, rows: pl.DataFrame, settings: Settings) -> PhaseShape:
    train, batches = settings.train, ceil(whole.prompts / settings.train.batch_prompts)
    sampled = replace(whole, prompts=whole.prompts / batches)
    if settings.plan.method.tops_up:
        return _adaptive_phase(name, batches, sampled, rows, settings.plan.group_size)
    right = all_right = solved = mixed = 0.0
    for successes, samples, size, count in rows.group_by("successes", "samples", "group_size").len().sort("*").rows():
        share = count * size / whole.rollouts
        right += share * _all_alike(successes, samples, 1)
        solved += share * (1 - _all_alike(samples - successes, samples, size))
        all_right += share * _all_alike(successes, samples, size)
        mixed += share * (1 - _all_alike(successes, samples, size) - _all_alike(samples - successes, samples, size))
    if settings.plan.method.imitates:
        return PhaseShape(name, batches, sampled, 1, replace(sampled, prompts=sampled.prompts * solved, group=1))
    if settings.plan.method.resamples:
        steps = ceil(batches / min(settings.plan.max_rounds, ceil(1 / mixed)))
        kept = min(train.batch_prompts, mixed * whole.prompts / steps)
        return PhaseShape(name, steps, sampled, batches / steps, replace(whole, prompts=kept))
    shares = {"ppo": 1.0, "pos_neg": 1.0, "rft": right, "masked_grpo": right - all_right}
    signal = 1.0 if train.kl or train.entropy else shares.get(train.objective, mixed)
    return PhaseShape(name, batches, sampled, 1, replace(sampled, prompts=sampled.prompts * signal))


def _adaptive_phase(name: str, steps: int, whole: BatchShape, rows: pl.DataFrame, most: int) -> PhaseShape:
    """As on a first visit. A mixed group is taken to keep half of its first draw, and at least a pair."""
    first = smallest_group(most)
    sizes = [min(most, first << doubling) for doubling in range(ceil(log2(most / first)) + 1)]
    drawn = mixed = 0.0
    for successes, samples, count in rows.group_by("successes", "samples").len().sort("*").rows():
        share, failures = count / len(rows), samples - successes
        drawn += share * (first + sum((b - a) * _all_alike(failures, samples, a) for a, b in pairwise(sizes)))
        mixed += share * (1 - _all_alike(successes, samples, first) - _all_alike(failures, samples, most))
    trained = replace(whole, prompts=whole.prompts * mixed, group=max(2, first / 2))
    return PhaseShape(name, steps, replace(whole, group=drawn / len(sizes)), len(sizes), trained, len(sizes) - 1)


def _all_alike(seen: int, samples: int, size: int) -> float:
    """The chance that `size` fresh samples all have an outcome that `seen` of `samples` had, under Jeffreys' prior."""
    return prod((seen + 0.5 + i) / (samples + 1 + i) for i in range(size))
