"""`sgpo runs`, `rollouts` and `chat`."""

import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from rich.console import Console

from sgpo.flows.terminal import Output, Shown, TerminalEvents, print_all
from sgpo_core.commands.rollouts import find_rollouts
from sgpo_core.commands.runs import Run, all_runs, distinct_runs, find_run
from sgpo_core.errors import InputError
from sgpo_core.report.tables import Table
from sgpo_core.store.store import Store


def runs(arguments: Namespace) -> Output:
    rows = [run.row(TerminalEvents()) for run in distinct_runs(Store(arguments.store))]
    shown = [
        (
            row["id"],
            row["title"],
            time.strftime("%Y-%m-%d %H:%M", time.localtime(row["started"])),
            row["state"],
            _scores(row),
        )
        for row in rows
    ]
    return {"runs": rows}, [Table("Runs", ("id", "name", "started", "state", "base → final"), shown)]


def _scores(run: dict[str, Any]) -> str:
    by_benchmark = groupby(sorted(run["scores"], key=lambda own: own["benchmark"]), lambda own: own["benchmark"])
    return "; ".join(f"{name} " + " → ".join(f"{score['avg']:.3f}" for score in own) for name, own in by_benchmark)


def stored_run(arguments: Namespace) -> Run:
    """For the commands that only read it."""
    if arguments.overrides:
        raise InputError(f"`sgpo {arguments.command}` reads a run as it was, so --set does not apply.")
    return find_run(Store(arguments.store, TerminalEvents().say), arguments.run)


def rollouts(arguments: Namespace) -> Output:
    filters = arguments.step, arguments.problem, arguments.verdict, arguments.limit
    rows = find_rollouts(stored_run(arguments), TerminalEvents(), *filters)
    return {"rollouts": rows}, _shown(rows, arguments.limit)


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


def chat(arguments: Namespace) -> Output:
    from sgpo_core.commands.chat import chatting

    store, events, turns = Store(arguments.store), TerminalEvents(), []
    wanted = arguments.name or arguments.run
    run = find_run(store, wanted) if wanted else next((own for own in reversed(all_runs(store)) if own.finished), None)
    if run is None:
        raise InputError(f"No run has finished in {store.root}.")
    console = Console(file=sys.__stdout__, markup=False, highlight=False, emoji=False, quiet=arguments.json)
    with chatting(run, arguments.overrides, events) as answer:
        events.say(f"This is the model of {run.title}. Each line is a question of its own, and Ctrl-D ends the chat.")
        for question in filter(None, map(str.strip, sys.stdin)):
            try:
                said = answer(question)
            except InputError as error:
                events.say(str(error))
                continue
            text = said.episode.transcript if said.episode and said.episode.tool_calls else said.text
            turns.append(
                {"question": question, "answer": said.problem.origin.prefill + text, "finished": said.finished}
            )
            print_all([f"{turns[-1]['answer']}{'' if said.finished else ' [cut off]'}"], console)
    return {"turns": turns}, []
