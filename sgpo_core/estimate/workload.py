"""What a run must compute, whatever the hardware: its sampling passes and training phases."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import inf
from statistics import fmean

import polars as pl

from sgpo_core.config.settings import Settings
from sgpo_core.curriculum.plan import make_plan, with_pass_rates
from sgpo_core.estimate.architecture import Architecture
from sgpo_core.estimate.drafting import Gains
from sgpo_core.estimate.evidence import Evidence
from sgpo_core.estimate.lengths import Lengths
from sgpo_core.estimate.rehearsal import Rehearsal, Tally


@dataclass(frozen=True)
class BatchShape:
    prompts: float
    group: float
    prompt_tokens: float
    answers: Lengths
    draft_gains: Gains = (1.0,)

    @property
    def rollouts(self) -> float:
        return self.prompts * self.group

    @cached_property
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
    """Batches sampled for a step: more than one for DAPO, and none for supervised training."""
    trained: BatchShape
    """The part of a step's rollouts that has a gradient."""
    taught: BatchShape | None = None
    """The part that a teacher scores."""


@dataclass(frozen=True)
class Models:
    policy: Architecture
    critic: Architecture | None = None
    reference: bool = False
    lora_rank: int | None = None
    updates: int = 1
    mini_batches: int = 1
    teacher: Architecture | None = None
    teacher_is_served: bool = False

    @classmethod
    def of(
        cls, settings: Settings, policy: Architecture, critic: Architecture | None, teacher: Architecture | None = None
    ) -> "Models":
        train = settings.train
        passes, is_served = (train.updates_per_batch, train.mini_batches), bool(settings.teacher.server)
        return cls(policy, critic, train.kl > 0, train.lora_rank, *passes, teacher, is_served)

    @property
    def held_teacher(self) -> Architecture | None:
        return None if self.teacher_is_served else self.teacher

    @property
    def parameters(self) -> int:
        """Of all that the learner differentiates through."""
        return self.policy.parameters + (self.critic.parameters if self.critic else 0)

    @property
    def trained_parameters(self) -> int:
        frozen = self.policy.parameters - self.policy.adapter_parameters(self.lora_rank) if self.lora_rank else 0
        return self.parameters - frozen

    @property
    def saved_bytes(self) -> int:
        """The trained weights and their two moments, in float32."""
        return 12 * self.trained_parameters


@dataclass(frozen=True)
class Workload:
    models: Models
    profiles: tuple[BatchShape, ...]
    phases: tuple[PhaseShape, ...]
    evaluations: tuple[BatchShape, ...]
    context: float
    """The longest sequence that must fit."""
    checkpoint_seconds: float = inf

    def with_answers(self, answers: Lengths) -> "Workload":
        own = partial(replace, answers=answers)
        phases = tuple(
            replace(each, sampled=own(each.sampled), trained=own(each.trained), taught=each.taught and own(each.taught))
            for each in self.phases
        )
        profiles, evaluations = (tuple(map(own, batches)) for batches in (self.profiles, self.evaluations))
        return replace(self, profiles=profiles, phases=phases, evaluations=evaluations)

    @property
    def busiest(self) -> BatchShape:
        """What a step trains on, in the phase that trains on the most."""
        return max(self.phases, key=lambda phase: phase.steps * phase.trained.rollouts).trained


def build_workload(settings: Settings, models: Models, evidence: Evidence) -> Workload:
    table, plan, limit = evidence.table, settings.plan, settings.sampling.max_tokens

    def batch(rows: pl.DataFrame, group: float, known_share: float = 0) -> BatchShape:
        prompt, gains = float(rows["prompt_tokens"].sum()) / len(rows), evidence.draft_gains.among(known_share)
        return BatchShape(len(rows), group, prompt, evidence.answers.to(rows), gains)

    planned = make_plan(table.filter(~pl.col("problem_id").is_in(list(evidence.left_out))), plan, settings.seed)
    profile = table if plan.table else table.sample(plan.method.profiled(len(table)) * plan.profiles, seed=0)
    planned, phases = with_pass_rates(planned, profile, plan.threshold), list[PhaseShape]()
    rehearsal, room = Rehearsal(settings), settings.train.max_steps or 2**62
    for rows in planned.rows.join(table, on="problem_id", maintain_order="left").partition_by("epoch", "phase"):
        sizes = rows["group_size"].unique()
        name = f"epoch {rows['epoch'][0]}, " + (f"G = {sizes[0]}" if len(sizes) == 1 else "mixed G")
        if (tally := rehearsal.of_phase(rows, room)).steps:
            known = 1 if rows["epoch"][0] > 1 else 0 if plan.table else len(profile) / len(table)
            phases.append(_phase(name, batch(rows, 1, known), tally))
            room -= phases[-1].steps

    whole, steps = batch(table, settings.profile.samples), sum(phase.steps for phase in phases)
    profiled = replace(whole, prompts=plan.method.profiled(len(table)))
    profiles = (profiled,) * (plan.epochs if plan.reprofile else 1) if plan.profiles and not plan.table else ()
    answers = whole.answers.moved(limit, settings.eval_max_tokens)
    # A policy's benchmarks share one queue.
    prompts = evidence.benchmark_prompts
    trained = 1 + (steps // settings.eval.every if settings.eval.every else 0)
    gains = (evidence.draft_gains.alone, *[evidence.draft_gains.known] * trained) if prompts else ()
    evaluations = tuple(BatchShape(len(prompts), settings.eval.samples, fmean(prompts), answers, own) for own in gains)
    context = max(table["prompt_tokens"]) + max(limit, settings.eval_max_tokens)
    every = settings.checkpoints.every_seconds
    return Workload(models, profiles, tuple(phases), evaluations, context, every)


def supervised(uniform: Workload) -> Workload:
    """One given answer for each problem of a uniform run."""
    given = [(phase, replace(phase.sampled, group=1)) for phase in uniform.phases]
    phases = tuple(replace(phase, sampled=batch, rounds=0, trained=batch, taught=None) for phase, batch in given)
    return replace(uniform, models=Models(uniform.models.policy, lora_rank=uniform.models.lora_rank), phases=phases)


def _phase(name: str, shape: BatchShape, tally: Tally) -> PhaseShape:
    steps = max(1, round(tally.steps))
    sampled = replace(shape, prompts=tally.groups / tally.rounds, group=tally.rollouts / tally.groups)
    group = tally.trained_rollouts / tally.trained_groups if tally.trained_groups else 1
    trained = replace(shape, prompts=max(tally.trained_groups, 1) / steps, group=group)
    groups = tally.taught_groups
    taught = replace(shape, prompts=groups / steps, group=tally.taught_rollouts / groups) if groups else None
    return PhaseShape(name, steps, sampled, tally.rounds / steps, trained, taught)
