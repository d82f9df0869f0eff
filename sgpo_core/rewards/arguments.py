"""What a user's reward function can ask for: under our names, under TRL's, and under verl's."""

import json
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from sgpo_core.rewards.grade import Attempt
from sgpo_core.rewards.signatures import VERL_NAMES

Arguments = dict[str, Any]
_OURS = ("question", "messages", "prompt_ids", "prefill", "gold", "ground_truth", "columns")


def row_of(attempt: Attempt) -> tuple[Arguments, Any, bool]:
    """Every column, the gold as the file holds it, and whether the file holds a chat."""
    record = json.loads(attempt.origin.record or "{}")
    columns = dict.fromkeys(attempt.origin.names) | (record["columns"] if record else json.loads(attempt.columns))
    return columns, record.get("gold", attempt.gold or None), record.get("is_chat", False)


def by_position(attempt: Attempt) -> list[Any]:
    return [attempt.completion, attempt.gold, json.loads(attempt.columns)]


def by_name(attempt: Attempt) -> Arguments:
    """A column hides our argument of the same name, unless that comes from the model."""
    (columns, gold, _), origin = row_of(attempt), attempt.origin
    return {
        "question": attempt.problem,
        "messages": list(origin.messages),
        "prompt_ids": list(origin.prompt_ids),
        "prefill": origin.prefill,
        "gold": attempt.gold or None,
        "ground_truth": gold,
        "columns": columns,
        **{name: value for name, value in columns.items() if value is not None or name not in _OURS},
        **for_verl(columns, origin.source),
        "completion": attempt.completion,
        "solution_str": attempt.completion,
        "completion_ids": list(attempt.tokens),
        "finished": attempt.finished,
    }


def for_verl(columns: Arguments, source: str) -> Arguments:
    nested = columns.get("extra_info")
    return {
        "data_source": columns.get("data_source") or source,
        "extra_info": columns | (nested if isinstance(nested, dict) else {}),
    }


def is_chat(attempt: Attempt) -> bool:
    return row_of(attempt)[2] or any(message["role"] == "system" for message in attempt.origin.messages)


def for_trl(attempts: Sequence[Attempt], as_chat: bool) -> tuple[Arguments, Arguments]:
    """All that it may name, as lists, and that part of it which TRL itself would pass."""
    rows = [by_name(attempt) for attempt in attempts]
    names = dict.fromkeys(name for row in rows for name in row)
    offered: Arguments = {name: [row.get(name) for row in rows] for name in names}
    texts = offered["completion"]
    trls = {
        "prompts": [list(each.origin.messages) if as_chat else each.problem for each in attempts],
        "completions": [[{"role": "assistant", "content": text}] for text in texts] if as_chat else texts,
        "completion_ids": offered["completion_ids"],
        "trainer_state": SimpleNamespace(global_step=attempts[0].steps_taken),
        "log_extra": _ignore,
        "log_metric": _ignore,
    }
    columns = {name: offered[name] for name in row_of(attempts[0])[0] if name not in ("prompt", "completion")}
    verls = {f"{name}s": offered[name] for name in VERL_NAMES}
    return offered | verls | trls, columns | trls


def _ignore(*_: object, **__: object) -> None: ...
