"""Reads what the model wrote in a run's training."""

from typing import Any

import polars as pl

from sgpo_core.commands.runs import Run
from sgpo_core.errors import InputError
from sgpo_core.stages.rollouts import read_rollouts
from sgpo_core.stages.workspace import Events


def find_rollouts(
    run: Run, events: Events, step: int | None, problem: str | None, verdict: str | None, limit: int
) -> list[dict[str, Any]]:
    """In the order of training, each with its `problem` and `gold`. A limit of 0 is none."""
    if not run.phases:
        return []
    problems = run.results(events).problems.select("problem_id", "problem", gold="answer")
    if problem is not None:
        by_id = problems.filter(pl.col("problem_id").str.starts_with(problem) & (len(problem) >= 4))
        problems = by_id if len(by_id) else problems.filter(pl.col("problem").str.contains(problem, literal=True))
        if problems.is_empty():
            raise InputError(f"No training problem of this run has the id {problem!r}, or that in its text.")
    wanted = {name: value for name, value in {"step": step, "verdict": verdict}.items() if value is not None}
    found: list[dict[str, Any]] = []
    is_whole = True
    for part in (part for phase in run.phases for part in read_rollouts(run.store, phase, step)):
        is_whole &= not part["verdict"].has_nulls()
        found += part.filter(True, **wanted).join(problems, on="problem_id", maintain_order="left").to_dicts()
        if 0 < limit <= len(found):
            break
    if not is_whole:
        events.say("Of some phases, this run kept only one group a step, without its verdicts.")
    return found[: limit or None]
