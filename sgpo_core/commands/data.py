"""`sgpo data`: how a problem file is read, or which problems a recipe's run would use."""

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import polars as pl

from sgpo_core.commands.arguments import Output, is_recipe
from sgpo_core.commands.session import Session
from sgpo_core.config.data import DataSettings
from sgpo_core.config.load import load_settings
from sgpo_core.config.prompt import PromptSettings
from sgpo_core.config.settings import Settings
from sgpo_core.pipeline.reading import read_inputs
from sgpo_core.pipeline.setup import Setup
from sgpo_core.problems import Needs, load_problems, messages_for, take
from sgpo_core.problems.chat import Chat
from sgpo_core.problems.loading import AcceptsGolds, EqualGolds
from sgpo_core.problems.prompts.instructions import has_instruction
from sgpo_core.report.tables import Table
from sgpo_core.rewards.grader import Grader
from sgpo_core.stages.log import Silent
from sgpo_core.stages.overlap import left_out
from sgpo_core.stages.problems import DROPPED
from sgpo_core.stages.subset import Subset
from sgpo_core.text import shortened

_PROMPTS_SHOWN = 3
_DROPPED_SHOWN = 10


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("file", help="a problem file, or a recipe")


def main(arguments: Namespace) -> Output:
    if is_recipe(arguments.file):
        session = replace(Session.in_terminal(arguments), recipe=arguments.file)
        result = inspect_recipe(session, session.settings(arguments.overrides))
        sets = (result, *result["further_sources"], *result["benchmarks"])
        return result, [table for own in sets for table in shown(own)]
    settings = load_settings(
        Settings(), [*arguments.overrides, f"data.train={json.dumps(arguments.file, ensure_ascii=False)}"]
    )
    setup, [source] = Setup(settings), settings.data.train_sources()
    with Grader(setup.verifier(source)) as grader:
        result = inspect(settings.data, setup.needs(source, grader), grader.accepts_golds, grader.equal_golds)
    return result, shown(result)


def inspect(
    data: DataSettings, needs: Needs, accepts_golds: AcceptsGolds, equal_golds: EqualGolds | None = None
) -> dict[str, Any]:
    """Reads the one training source as a run would. No model is loaded, so no tokens are counted."""
    [source], prompt = data.train_sources(), needs.prompt
    found = load_problems(source, data.seed, accepts_golds, equal_golds, needs)
    used = take(found.problems, data.limit, data.seed)
    return _described(source.path, found.facts(), found.dropped, used, prompt)


def inspect_recipe(session: Session, settings: Settings) -> dict[str, Any]:
    """It runs the stages that read them, which need the model's tokenizer but not its weights."""
    with (
        replace(session, events=Silent()).in_scratch_store() as scratch,
        scratch.opened(settings, "data", resumable=False) as (setup, cache),
    ):
        inputs = read_inputs(setup, cache)
        first, *further = (
            _of_part(inputs.problems, name, left_out(inputs.overlap)) for name in inputs.problems.sources
        )
        benchmarks = [
            _of_part(problems, source, []) | {"benchmark": name}
            for name, problems in inputs.benchmarks.items()
            for source in problems.sources
        ]
    return first | {"further_sources": further, "benchmarks": benchmarks}


def _of_part(problems: Subset, source: str, in_benchmarks: list[str]) -> dict[str, Any]:
    part, chosen = problems.sources[source], problems.frame.filter(source=source)
    used = chosen.filter(~pl.col("problem_id").is_in(in_benchmarks))
    stage, facts, dropped = part.stage, part.made.facts, part.made.table(DROPPED)
    return _described(stage.data.source.path, facts, dropped, used, stage.needs.prompt, len(chosen) - len(used))


def _described(
    file: str,
    facts: dict[str, Any],
    dropped: pl.DataFrame,
    used: pl.DataFrame,
    prompt: PromptSettings,
    overlap: int = 0,
) -> dict[str, Any]:
    notes = [*facts["warnings"], *facts["notes"]]
    if not prompt.columns and any(map(has_instruction, used["problem"].head(_PROMPTS_SHOWN))):
        notes.append("Problems with an answer instruction of their own get no other. data.strip=true removes theirs.")
    return {
        "file": file,
        **{name: facts[name] for name in ("columns", "read", "duplicates", "filtered")},
        "notes": notes,
        "dropped": len(dropped),
        "beyond_limit": facts["problems"] - len(used) - overlap,
        "in_a_benchmark": overlap,
        "reasons": facts["dropped"],
        "dropped_rows": dropped.to_dicts(),
        "prompts": [
            {
                "row": row["row"],
                "messages": messages_for(row["problem"], row["history"], prompt),
                "tools": Chat.load(row["history"]).tools,
                "text": row.get("prompt"),
                "answer": row["answer"],
            }
            for row in used.head(_PROMPTS_SHOWN).to_dicts()
        ],
        "problems": used.select("problem_id", "problem", "answer").rename({"problem_id": "id"}).to_dicts(),
    }


def shown(result: dict[str, Any]) -> Iterator[Table]:
    counts = {"Duplicates merged": "duplicates", "Filtered out": "filtered", "Beyond the limit": "beyond_limit"}
    counts["Also in a benchmark"] = "in_a_benchmark"
    reasons = "".join(f"\n  {count:,} {reason}" for reason, count in result["reasons"].items())
    summary = [
        *((f"{role.capitalize()} from", ", ".join(names)) for role, names in result["columns"].items()),
        ("Rows read", f"{result['read']:,}"),
        *((label, f"{result[key]:,}") for label, key in counts.items() if result[key]),
        ("Dropped", f"{result['dropped']:,}{reasons}"),
        ("Problems kept", f"{len(result['problems']):,}"),
        *(("Note", note) for note in result["notes"]),
    ]
    yield Table(
        f"Benchmark {result['benchmark']}, from {result['file']}" if "benchmark" in result else result["file"],
        ("", ""),
        summary,
    )
    if dropped := result["dropped_rows"][:_DROPPED_SHOWN]:
        more = f"The first {_DROPPED_SHOWN}; --json lists them all." if result["dropped"] > _DROPPED_SHOWN else ""
        places = [f"{row['file']}:{row['row']}" if row["file"] else row["row"] for row in dropped]
        rows = [
            (place, row["reason"], shortened(" ".join(row["problem"].split()), 60), shortened(row["answer"], 60))
            for place, row in zip(places, dropped, strict=True)
        ]
        yield Table("Dropped", ("row", "why", "problem", "gold"), rows, more)
    for each in result["prompts"]:
        parts = [("prompt", each["text"])] if each["text"] else _chat_parts(each)
        lines = [(role, shortened(text, 2000)) for role, text in (*parts, ("gold", each["answer"]))]
        yield Table(f"Row {each['row']}", ("", ""), lines)


def _chat_parts(prompt: dict[str, Any]) -> list[tuple[str, str]]:
    parts = [("tools", json.dumps(prompt["tools"]))] if prompt["tools"] else []
    for message in prompt["messages"]:
        calls = json.dumps(message["tool_calls"]) if "tool_calls" in message else ""
        parts.append((message["role"], message["content"] + calls))
    return parts
