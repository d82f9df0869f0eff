"""What a user's reward function can ask for: under our names, under TRL's, and under verl's."""

import json
from collections.abc import Callable, Sequence
from itertools import groupby
from types import SimpleNamespace
from typing import Any

from sgpo_core.rewards.chat_text import ChatText
from sgpo_core.rewards.grade import Attempt

Arguments = dict[str, Any]
VERL_NAMES = ("data_source", "solution_str", "ground_truth", "extra_info")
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
        "prompt_ids": _listed(origin.prompt_ids),
        "prefill": origin.prefill,
        "gold": attempt.gold or None,
        "ground_truth": gold,
        "columns": columns,
        **{name: value for name, value in columns.items() if value is not None or name not in _OURS},
        **_for_verl(attempt, columns),
        "completion": attempt.completion,
        "completion_ids": _listed(attempt.tokens),
        "finished": attempt.finished,
    }


def is_chat(attempt: Attempt) -> bool:
    """As in TRL, where only chats can have tools."""
    return row_of(attempt)[2] or attempt.dialogue is not None


def for_trl(
    attempts: Sequence[Attempt], as_chat: bool, log_metric: Callable[[str, float], None]
) -> tuple[Arguments, Arguments]:
    """All that it may name, as lists, and that part of it which TRL itself would pass."""
    rows = [by_name(attempt) for attempt in attempts]
    names = dict.fromkeys(name for row in rows for name in row)
    offered: Arguments = {name: [row.get(name) for row in rows] for name in names}
    first, chats = attempts[0], [_replies(each) for each in attempts]
    prompts = [list(each.origin.messages) for each in attempts]
    trls = {
        "prompts": prompts if as_chat else list(map(ChatText.of, (each.problem for each in attempts), prompts)),
        "completions": chats if as_chat else list(map(_as_text, offered["completion"])),
        "completion_ids": offered["completion_ids"],
        "trainer_state": SimpleNamespace(global_step=first.steps_taken, max_steps=first.steps_planned),
        "log_extra": _ignore,
        "log_metric": log_metric,
    }
    columns = {name: offered[name] for name in row_of(first)[0] if name not in ("prompt", "completion")}
    verls = {f"{name}s": offered[name] for name in VERL_NAMES}
    return offered | verls | trls, columns | trls


def _for_verl(attempt: Attempt, columns: Arguments) -> Arguments:
    nested = columns.get("extra_info")
    # verl counts the prompt, each turn of the model, and each round of results.
    turns = 1 + len(list(groupby(message["role"] == "assistant" for message in _replies(attempt))))
    return {
        "data_source": columns.get("data_source") or attempt.origin.source,
        "solution_str": attempt.dialogue.text if attempt.dialogue else attempt.completion,
        "extra_info": columns
        | (nested if isinstance(nested, dict) else {})
        | {"num_turns": turns, "rollout_reward_scores": {}},
    }


def _replies(attempt: Attempt) -> list[Arguments]:
    if attempt.dialogue and attempt.dialogue.messages:
        return list(attempt.dialogue.messages)
    return [{"role": "assistant", "content": attempt.completion}]


def _as_text(completion: str) -> ChatText:
    return ChatText.of(completion, [{"role": "assistant", "content": completion}])


def _listed(tokens: Sequence[int] | None) -> list[int] | None:
    return None if tokens is None else list(tokens)


def _ignore(*_: object, **__: object) -> None: ...
