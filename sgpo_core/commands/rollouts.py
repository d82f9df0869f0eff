"""`sgpo rollouts`: read what the model wrote, in training, in the profile or in an evaluation."""

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import polars as pl

from sgpo_core.commands.arguments import Output, count_or_zero
from sgpo_core.commands.session import Session, stored_run
from sgpo_core.commands.terminal import Shown
from sgpo_core.errors import InputError
from sgpo_core.results.answers import as_rows, sampled_answers, trained_answers
from sgpo_core.results.runs import Run, newest_with_samples
from sgpo_core.rewards.grade import Verdict
from sgpo_core.text import shortened

_LONGEST_COLUMN = 200


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run", nargs="?", help="a run's name or id (the newest command that sampled)")
    parser.add_argument("--stage", choices=("profile", "train", "evaluate"), help="(train, or else what there is)")
    parser.add_argument("--step", type=count_or_zero, metavar="N", help="only this step; 0 is the base model")
    parser.add_argument("--problem", help="only the problems with this id, or with this in their text")
    parser.add_argument("--verdict", choices=[*map(str, Verdict)], help="only this verdict")
    parser.add_argument("--limit", type=count_or_zero, default=20, metavar="N", help="the most to show; 0 is all (20)")


def main(arguments: Namespace) -> Output:
    if arguments.run is None and not arguments.overrides:
        run = newest_with_samples(Session.in_terminal(arguments).store)
    else:
        run = stored_run(arguments)  # It refuses --set.
    stage = arguments.stage or _furthest_stage(run)
    rows = find_rollouts(run, arguments.step, arguments.problem, arguments.verdict, arguments.limit, stage)
    return {"stage": stage, "rollouts": rows}, _shown(rows, arguments.limit)


def _furthest_stage(run: Run) -> str:
    return "train" if run.phases else "profile" if run.results().profile_samples else "evaluate"


def find_rollouts(
    run: Run, step: int | None, problem: str | None, verdict: str | None, limit: int, stage: str = "train"
) -> list[dict[str, Any]]:
    """Each with its `problem`, `gold` and `columns`. A limit of 0 is none."""
    found: list[dict[str, Any]] = []
    is_whole = True
    for part in _parts(run, stage, step, problem):
        is_whole &= not part["verdict"].has_nulls()
        found += as_rows(part.filter(verdict=verdict) if verdict else part)
        if 0 < limit <= len(found):
            break
    if not is_whole:
        run.store.say("This run did not keep the verdicts of all its answers.")
    return found[: limit or None]


def _parts(run: Run, stage: str, step: int | None, wanted: str | None) -> Iterator[pl.DataFrame]:
    """In the order of training. The newest weights' evaluations come first."""
    results = run.results()
    if stage == "train":
        if run.phases:
            yield from trained_answers(run, _chosen([results.problems], wanted)[0], step)
        return
    sampled = results.profile_samples if stage == "profile" else results.of("evaluate", "samples")
    sampled = sorted(sampled, key=lambda own: (own.role.policy != "final", -(own.role.step or 0)))
    sampled = [own for own in sampled if step in (None, own.role.step or 0)]
    sets = [results.problems if stage == "profile" else results.benchmark(own) for own in sampled]
    for samples, problems in zip(sampled, _chosen(sets, wanted), strict=True):
        yield from sampled_answers(results, samples, problems)


def _chosen(sets: list[pl.DataFrame], wanted: str | None) -> list[pl.DataFrame]:
    if wanted is None or not sets:
        return sets
    by_id = pl.col("problem_id").str.starts_with(wanted) & (len(wanted) >= 4)
    for condition in (by_id, pl.col("problem").str.contains(wanted, literal=True)):
        if any(map(len, chosen := [problems.filter(condition) for problems in sets])):
            return chosen
    raise InputError(f"No problem of this stage has the id {wanted!r}, or that in its text.")


def _shown(rows: list[dict[str, Any]], limit: int) -> Iterator[Shown]:
    for (place, problem_id), group in groupby(rows, lambda row: (_place(row), row["problem_id"])):
        first, *_ = own = list(group)
        yield f"{place}, problem {problem_id}" + (f", gold {_on_one_line(first['gold'])}" if first["gold"] else "")
        yield _quoted(first["problem"])
        yield from (f"  {_on_one_line(name)} = {_on_one_line(value)}" for name, value in first["columns"].items())
        for row in own:
            yield f"  {_outcome(row)}"
            yield _quoted(row["text"])
        yield ""
    if not rows or len(rows) == limit:
        yield f"These are the first {limit}. --limit 0 shows all." if rows else "No stored rollout matches."


def _place(row: dict[str, Any]) -> str:
    if "benchmark" not in row:
        return f"Step {row['step']}" if "step" in row else "Profile"
    model = f"Step {row['step']}" if row["policy"] == "step" else f"The {row['policy']} model"
    return f"{model} on {_on_one_line(row['benchmark'])}"


def _outcome(row: dict[str, Any]) -> str:
    cut_off = None if row["finished"] or row["verdict"] == Verdict.CUT_OFF else "cut off"
    reward = "no reward" if row["reward"] is None else f"reward {row['reward']:g}"
    score = row.get("score")
    parts = {"verifier": score} if row["functions"] or score not in (None, row["reward"]) else {}
    scores = ", ".join(
        f"{name} {'none' if own is None else f'{own:g}'}" for name, own in (parts | row["functions"]).items()
    )
    return ", ".join(filter(None, (row["verdict"], cut_off, reward))) + (f" ({scores})" if scores else "")


def _on_one_line(value: Any) -> str:
    text = " ".join(value.split()) if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return shortened(text, _LONGEST_COLUMN)


def _quoted(text: str) -> str:
    """So that nothing in it can pass for a line of ours."""
    return "\n".join(f"  │ {line}" for line in text.split("\n"))
