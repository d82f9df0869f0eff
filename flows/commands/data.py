"""`sgpo data FILE`: how a problem file is read."""

import json
from typing import Any

from rich.console import Console
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from sgpo_core.config.data import DataSettings, PromptSettings
from sgpo_core.problems import load_problems, messages_for, take
from sgpo_core.problems.chat import Chat
from sgpo_core.problems.loading import AcceptsGolds, EqualGolds
from sgpo_core.problems.prompts.instructions import has_instruction
from sgpo_core.text import printable

_PROMPTS_SHOWN = 3
_DROPPED_SHOWN = 10


def inspect(
    file: str,
    data: DataSettings,
    prompt: PromptSettings,
    accepts_golds: AcceptsGolds,
    equal_golds: EqualGolds | None = None,
) -> dict[str, Any]:
    """Read the file as the training source would be read. No model is loaded, so no tokens are counted."""
    found = load_problems(data.model_copy(update={"train": file}).train_source(), data.seed, accepts_golds, equal_golds)
    problems = take(found.problems, data.limit, data.seed)
    notes = list(found.notes)
    if any(map(has_instruction, problems["problem"].head(_PROMPTS_SHOWN))):
        notes.append("Problems with an answer instruction of their own get no other. data.strip=true removes theirs.")
    return {
        "file": file,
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


def show(result: dict[str, Any], console: Console) -> None:
    summary = Table.grid(padding=(0, 2))
    summary.add_column(style="bold")
    summary.add_column(overflow="fold")
    summary.add_row("Source", _plain(result["file"]))
    for role, names in result["columns"].items():
        summary.add_row(f"{role.capitalize()} from", _plain(", ".join(names)))
    summary.add_row("Rows read", f"{result['read']:,}")
    for label, key in (
        ("Duplicates merged", "duplicates"),
        ("Filtered out", "filtered"),
        ("Beyond data.limit", "beyond_limit"),
    ):
        if result[key]:
            summary.add_row(label, f"{result[key]:,}")
    reasons = "".join(f"\n  {count:,} {reason}" for reason, count in result["reasons"].items())
    summary.add_row("Dropped", _plain(f"{result['dropped']:,}{reasons}"))
    summary.add_row("Problems kept", f"{len(result['problems']):,}")
    for note in result["notes"]:
        summary.add_row("Note", _plain(note))
    console.print(summary)

    if result["dropped_rows"]:
        more = f"The first {_DROPPED_SHOWN}; --json lists them all." if result["dropped"] > _DROPPED_SHOWN else None
        table = Table("Row", "Dropped for", "Problem", "Gold", caption=more)
        for row in result["dropped_rows"][:_DROPPED_SHOWN]:
            place = f"{row['file']}:{row['row']}" if row["file"] else str(row["row"])
            cells = (place, row["reason"], " ".join(row["problem"].split()), row["answer"])
            table.add_row(*(_plain(cell, 60) for cell in cells))
        console.print(table)

    for each in result["prompts"]:
        parts = [("tools", json.dumps(each["tools"]))] if each["tools"] else []
        for message in each["messages"]:
            calls = json.dumps(message["tool_calls"]) if "tool_calls" in message else ""
            parts.append((message["role"], message["content"] + calls))
        parts.append(("gold", each["answer"]))
        body = Text("\n").join(Text.assemble((f"{_plain(role)}: ", "bold"), _plain(text, 2000)) for role, text in parts)
        console.print(Panel(body, title=f"Row {each['row']}", title_align="left"))


def _plain(text: str, limit: int = 4000) -> Text:
    """Users' text is never read as markup, and its control characters are shown instead of sent to the terminal."""
    text = text if len(text) <= limit else text[: limit - 1] + "…"
    return Text(printable(text))
