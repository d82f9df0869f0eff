"""Problems that come as a list of chat messages."""

from dataclasses import dataclass
from typing import Any

from sgpo_core.problems.cleaning.cells import as_text, lookup, structured
from sgpo_core.problems.problem_set import Unusable

_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "developer": "system"}


@dataclass(frozen=True)
class Chat:
    history: list[dict[str, str]]
    """The system message and any turns before the question."""
    question: str
    reply: str
    replying: tuple[str, ...] = ()
    """The roles that speak after the question."""


def chat_of(value: Any) -> Chat | None:
    """None if the value is not a chat. The question is the user's last message."""
    value = structured(value)
    if not isinstance(value, list) or not value or not all(isinstance(each, dict) for each in value):
        return None
    messages = []
    for each in value:
        role = as_text(lookup(each, "role") or lookup(each, "from") or "user").lower()
        content = _text(lookup(each, "content") or lookup(each, "value"))
        messages.append({"role": _ROLES.get(role, role), "content": content})
    asked = [index for index, message in enumerate(messages) if message["role"] == "user"]
    if not asked:
        return Chat([], "", "")
    last = asked[-1]
    reply = messages[-1]["content"] if last < len(messages) - 1 else ""
    history = [each for each in messages[:last] if each["content"]]
    return Chat(history, messages[last]["content"], reply, tuple(each["role"] for each in messages[last + 1 :]))


def _text(content: Any) -> str:
    if not isinstance(content, list):
        return as_text(content)
    parts = [lookup(part, "text") if isinstance(part, dict) else part for part in content]
    if None in parts:
        raise Unusable("problem is not only text")
    return "\n".join(map(as_text, parts))
