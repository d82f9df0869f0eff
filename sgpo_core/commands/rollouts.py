"""`sgpo rollouts`: read what the model wrote in training."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import polars as pl

from sgpo_core.commands.arguments import Output, count, count_or_zero
from sgpo_core.commands.session import stored_run
from sgpo_core.commands.terminal import Shown
from sgpo_core.errors import InputError
from sgpo_core.results.runs import Run
from sgpo_core.rewards.grade import Verdict
from sgpo_core.stages.rollouts import read_rollouts


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run", help="a run's name or id")
    parser.add_argument("--step", type=count, metavar="N", help="only this step")
    parser.add_argument("--problem", help="only the problems with this id, or with this in their text")
    parser.add_argument("--verdict", choices=[*map(str, Verdict)], help="only this verdict")
    parser.add_argument("--limit", type=count_or_zero, default=20, metavar="N", help="the most to show; 0 is all (20)")


def main(arguments: Namespace) -> Output:
    rows = find_rollouts(stored_run(arguments), arguments.step, arguments.problem, arguments.verdict, arguments.limit)
    return {"rollouts": rows}, _shown(rows, arguments.limit)


def find_rollouts(
    run: Run, step: int | None, problem: str | None, verdict: str | None, limit: int
) -> list[dict[str, Any]]:
    """In the order of training, each with its `problem` and `gold`. A limit of 0 is none."""
    if not run.phases:
        return []
    problems = run.results().problems.select("problem_id", "problem", gold="answer")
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
        run.store.say("Of some phases, this run kept only one group a step, without its verdicts.")
    return found[: limit or None]


def _shown(rows: list[dict[str, Any]], limit: int) -> Iterator[Shown]:
    for (step, problem_id), group in groupby(rows, lambda row: (row["step"], row["problem_id"])):
        first, *_ = own = list(group)
        yield f"Step {step}, problem {problem_id}" + (f", gold {first['gold']}" if first["gold"] else "")
        yield _quoted(first["problem"])
        for row in own:
            reward = "no reward" if row["reward"] is None else f"reward {row['reward']:g}"
            yield "  " + ", ".join(filter(None, (row["verdict"], reward)))
            yield _quoted(row["text"])
        yield ""
    if not rows or len(rows) == limit:
        yield f"These are the first {limit}. --limit 0 shows all." if rows else "No stored rollout matches."


def _quoted(text: str) -> str:
    """So that nothing in it can pass for a line of ours."""
    return "\n".join(f"  │ {line}" for line in text.split("\n"))
