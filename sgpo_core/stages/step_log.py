"""A phase's record, with one row for each step."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from itertools import compress
from pathlib import Path
from statistics import fmean
from typing import Any

import polars as pl
import polars.selectors as cs

from sgpo_core.cost.ledger import Cost, total
from sgpo_core.cost.shape import Shape
from sgpo_core.cost.work import Work
from sgpo_core.evaluation.scores import PARTIAL
from sgpo_core.rewards.grade import Failure, Verdict, metrics_of
from sgpo_core.rl.step import Step
from sgpo_core.rl.trajectory import Trajectory, group_of
from sgpo_core.stages.grades import GRADES

STEPS, _STATE = "steps.parquet", "state.json"

# Null on a step with no signal, which runs no forward pass.
_LEARNER_COLUMNS = ("entropy", "grad_norm", "clip_fraction", "logprob_gap", "effective_sample_size", "loss", "lr")
_FLOAT_COLUMNS = (*_LEARNER_COLUMNS, "step", "seconds", "reward")


@dataclass
class StepLog:
    step: int = 0
    """The last step taken, counted over the whole run."""
    source: dict[str, Any] = field(default_factory=dict)
    steps: list[dict[str, Any]] = field(default_factory=list)
    grades: list[pl.DataFrame] = field(default_factory=list)
    """Of every rollout, where the strategy keeps the difficulty table current."""

    @classmethod
    def read(cls, folder: Path) -> "StepLog":
        steps = pl.read_parquet(folder / STEPS, glob=False).to_dicts()
        grades = [pl.read_parquet(folder / GRADES, glob=False)] if (folder / GRADES).exists() else []
        return cls(steps=steps, grades=grades, **json.loads((folder / _STATE).read_bytes()))

    def write(self, folder: Path) -> None:
        types = dict.fromkeys(_FLOAT_COLUMNS, pl.Float64) | {"step": pl.Int64}
        steps = pl.DataFrame(self.steps, infer_schema_length=None) if self.steps else pl.DataFrame(schema=types)
        # A server does not count its passes.
        steps = steps.cast(pl.Schema(types)).cast({cs.by_name("decode_passes", require_all=False): pl.Int64})
        steps.cast({cs.starts_with("reward/", "accuracy"): pl.Float64}).write_parquet(folder / STEPS)
        if self.grades:
            pl.concat(self.grades, how="vertical_relaxed", rechunk=True).write_parquet(folder / GRADES)
        (folder / _STATE).write_text(json.dumps({"step": self.step, "source": self.source}))

    def add(self, step: Step, cost: Cost) -> None:
        groups, drawn = step.sampled, step.trajectories
        # An episode that failed as it began has no tokens.
        versions = [version for each in drawn for version in compress(each.versions, each.mask)]
        row = {
            "step": step.number,
            "seconds": step.elapsed,
            "reward": _mean(each.reward for each in drawn if each.rewarded),
            "accuracy": _mean(each.grade.credit for each in drawn if each.judged),
            **{f"reward/{name}": _mean(each.scores[name] for each in drawn) for name in drawn[0].scores},
            **_logged_means(drawn),
            "mixed_groups": fmean(group_of(group).mixed for group in groups),
            "length": cost.tokens / cost.rollouts,
            "cut_offs": fmean(not each.finished for each in drawn),
            "grading_failures": sum(map(_has_failure, drawn)),
            **_episode_means(drawn),
            "staleness": max(step.staleness, default=0),
            "mean_staleness": step.number - 1 - fmean(versions or [step.number - 1]),
            "decode_passes": step.decode_passes,
            "tokens_per_pass": cost.tokens / max(1, cost.tokens - sum(each.drafted.accepted for each in drawn)),
            "prompts": len(groups),
            "rollouts": cost.rollouts,
            "tokens": cost.tokens,
            **dict.fromkeys(_LEARNER_COLUMNS),
            **step.update.metrics,
            **{f"seconds_{part}": seconds for part, seconds in step.seconds.items()},
            "flops_paper": float(cost.paper),
            "flops_executed": float(cost.executed),
            "flops_rejected": float(cost.rejected),
            "device_seconds": cost.device_seconds,
        }
        self.step, self.source = step.number, step.source_state
        self.steps.append(row)

    def add_sources(self, step: Step, sources: Iterable[str]) -> None:
        judged = [each for each in step.trajectories if each.judged]
        for name in sources:
            credits = (each.grade.credit for each in judged if each.problem.origin.source == name)
            self.steps[-1][f"accuracy/{name}"] = _mean(credits)

    def add_grades(self, step: Step) -> None:
        rows = [
            {"step": step.number, "problem_id": each.problem.id, "index": each.index, "finished": each.finished}
            | {"tokens": each.length, "prompt_tokens": len(each.problem.prompt), "verdict": str(each.grade.verdict)}
            | {PARTIAL: each.grade.partial_credit}
            for each in step.trajectories
        ]
        self.grades.append(pl.DataFrame(rows, infer_schema_length=None))

    @property
    def cost(self) -> Cost:
        return total(map(Cost.of_step, self.steps))

    def facts(self) -> dict[str, Any]:
        spent = {"cost": asdict(self.cost), "seconds": sum(row["seconds"] for row in self.steps)}
        return {"first_step": self.step - len(self.steps) + 1, "last_step": self.step, **spent}


def _mean(values: Iterable[object]) -> float | None:
    """Of those that are numbers."""
    numbers = [value for value in values if isinstance(value, float)]
    return fmean(numbers) if numbers else None


def _logged_means(drawn: list[Trajectory]) -> dict[str, float | None]:
    """Of what reward functions told `log_metric`."""
    logged = [own for each in drawn for own in (each.grade.metrics, *map(metrics_of, each.scores.values()))]
    names = sorted({name for own in logged for name in own})
    return {f"metric/{name}": _mean(own.get(name) for own in logged) for name in names}


def _episode_means(drawn: list[Trajectory]) -> dict[str, float]:
    counts = [(own.turns, own.tool_calls, len(own.tool_errors)) for each in drawn if (own := each.episode)]
    return dict(zip(("turns", "tool_calls", "tool_errors"), map(fmean, zip(*counts, strict=True)), strict=False))


def _has_failure(trajectory: Trajectory) -> bool:
    added = any(isinstance(score, Failure) for score in trajectory.scores.values())
    return added or trajectory.grade.verdict in (Verdict.TIMEOUT, Verdict.ERROR)


def step_cost(
    step: Step, policy: Shape, devices: int, paper_flops: int, critic: Shape | None = None, teacher: Shape | None = None
) -> Cost:
    rollouts = step.trajectories
    tokens = sum(rollout.length for rollout in rollouts)
    executed = policy.flops(sum((rollout.work for rollout in rollouts), Work()) + step.update.work)
    executed += critic.flops(step.update.critic_work) if critic else 0
    executed += teacher.flops(step.teacher_work + step.update.teacher_work) if teacher else 0
    executed += step.reward_model_flops
    seconds, rejected = devices * step.elapsed, policy.flops(sum((own.drafted.rejected for own in rollouts), Work()))
    return Cost(paper_flops * policy.parameters * tokens, executed + rejected, len(rollouts), tokens, seconds, rejected)
