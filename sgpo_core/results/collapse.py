"""Tells that a run has collapsed, and what to try."""

import polars as pl

from sgpo_core.config.settings import Settings
from sgpo_core.evaluation.collapse import collapse
from sgpo_core.results.results import Results


def why_collapsed(run: Results) -> str | None:
    """It looks back to the base model and to the middle of training. More looks would find a fall by chance."""
    for benchmark, (base, final) in run.before_and_after.items():
        last = final.scored.role.step or 0
        steps = [own for own in run.evaluations if own.policy == "step" and own.scored.role.benchmark == benchmark]
        halfway = [own for own in steps if (own.scored.role.step or 0) <= last / 2][-1:]
        for earlier in (base, *halfway):
            since = earlier.scored.role.step or 0
            entropies = run.steps.filter(pl.col("step") > since)["entropy"].drop_nulls()
            if sign := collapse(earlier.grades, final.grades, entropies):
                when = f"after step {since}" if since else "in training"
                return f"The policy collapsed {when}: on {benchmark}, {sign}. Try {_remedy(run.settings)}."
    return None


def _remedy(settings: Settings) -> str:
    plan, train = settings.plan, settings.train
    if plan.method.imitates:
        return 'plan.strategy="online", which also learns from wrong answers'
    if train.objective in ("rft", "masked_grpo"):
        return 'train.objective="dapo", which also learns from wrong answers'
    if plan.method.plans_by_bucket:
        return 'plan.strategy="online", which keeps retrying the unsolved problems'
    warmer = ", or plan.cooling=1" if plan.cools else ""
    return f"train.lr={train.lr / 2:g}{warmer}"
