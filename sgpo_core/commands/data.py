"""`sgpo data FILE`: how a problem file is read."""

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from typing import Any

from sgpo_core.commands.arguments import Output
from sgpo_core.config.data import DataSettings
from sgpo_core.config.load import load_settings
from sgpo_core.config.settings import Settings
from sgpo_core.pipeline.setup import Setup
from sgpo_core.problems import Needs, load_problems, messages_for, take
from sgpo_core.problems.chat import Chat
from sgpo_core.problems.loading import AcceptsGolds, EqualGolds
from sgpo_core.problems.prompts.instructions import has_instruction
from sgpo_core.report.tables import Table
from sgpo_core.rewards.grader import Grader

_PROMPTS_SHOWN = 3
_DROPPED_SHOWN = 10


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("file")


def main(arguments: Namespace) -> Output:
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
    problems = take(found.problems, data.limit, data.seed)
    notes = list(found.notes)
    if not prompt.columns and any(map(has_instruction, problems["problem"].head(_PROMPTS_SHOWN))):
        notes.append("Problems with an answer instruction of their own get no other. data.strip=true removes theirs.")
    return {
        "file": source.path,
        "columns": found.columns,
        "notes": [*found.warnings, *notes],
        "read": found.read,
        "duplicates": found.duplicates,
        "filtered": found.filtered,
        "dropped": found.dropped.height,
        "beyond_limit": found.problems.height - problems.height,
        "reasons": found.reasons,
        "dropped_rows": found.dropped.to_dicts(),
        "prompts": [
            {
                "row": row["row"],
                "messages": messages_for(row["problem"], row["history"], prompt),
                "tools": Chat.load(row["history"]).tools,
                "answer": row["answer"],
            }
            for row in problems.head(_PROMPTS_SHOWN).to_dicts()
        ],
        "problems": problems.select("problem_id", "problem", "answer").rename({"problem_id": "id"}).to_dicts(),
    }


def shown(result: dict[str, Any]) -> Iterator[Table]:
    counts = {"Duplicates merged": "duplicates", "Filtered out": "filtered", "Beyond data.limit": "beyond_limit"}
    reasons = "".join(f"\n  {count:,} {reason}" for reason, count in result["reasons"].items())
    summary = [
        *((f"{role.capitalize()} from", ", ".join(names)) for role, names in result["columns"].items()),
        ("Rows read", f"{result['read']:,}"),
        *((label, f"{result[key]:,}") for label, key in counts.items() if result[key]),
        ("Dropped", f"{result['dropped']:,}{reasons}"),
        ("Problems kept", f"{len(result['problems']):,}"),
        *(("Note", note) for note in result["notes"]),
    ]
    yield Table(result["file"], ("", ""), summary)
    if dropped := result["dropped_rows"][:_DROPPED_SHOWN]:
        more = f"The first {_DROPPED_SHOWN}; --json lists them all." if result["dropped"] > _DROPPED_SHOWN else ""
        places = [f"{row['file']}:{row['row']}" if row["file"] else row["row"] for row in dropped]
        rows = [
            (place, row["reason"], _start(" ".join(row["problem"].split()), 60), _start(row["answer"], 60))
            for place, row in zip(places, dropped, strict=True)
        ]
        yield Table("Dropped", ("row", "why", "problem", "gold"), rows, more)
    for each in result["prompts"]:
        parts = [("tools", json.dumps(each["tools"]))] if each["tools"] else []
        for message in each["messages"]:
            calls = json.dumps(message["tool_calls"]) if "tool_calls" in message else ""
            parts.append((message["role"], message["content"] + calls))
        parts.append(("gold", each["answer"]))
        yield Table(f"Row {each['row']}", ("", ""), [(role, _start(text, 2000)) for role, text in parts])


def _start(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"
