"""Chat messages, in the spellings of OpenAI and ShareGPT."""

import json
from typing import Any

from sgpo_core.problems.cells import as_text, jsonable, lookup, structured
from sgpo_core.problems.chat import Message
from sgpo_core.problems.problem_set import Unusable

_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "developer": "system", "bot": "assistant"}
_ROLES |= dict.fromkeys(("function", "observation", "ipython"), "tool") | {"function_call": "assistant"}


def messages_in(value: Any) -> list[Message]:
    """Empty if the value is not a chat, so that an answer which is JSON stays text."""
    items = structured(value)
    if not isinstance(items, list) or not all(isinstance(each, dict) for each in items):
        return []
    if any("role" in each for each in items):
        items = [_from_responses_api(each) for each in items if each.get("type") != "reasoning"]
    roles = [as_text(lookup(each, "role") or lookup(each, "from")).lower() for each in items]
    if not any(roles) and not all(len(each) == 1 and lookup(each, "content") for each in items):
        return []
    return [_message(each, role or "user") for each, role in zip(items, roles, strict=True)]


def turns_in(value: Any) -> list[Message]:
    """A history: a chat, or a list of questions with their answers."""
    turns = structured(value)
    if isinstance(turns, list) and all(isinstance(each, list) and len(each) == 2 for each in turns):
        turns = [{"role": role, "content": turn[i]} for turn in turns for i, role in enumerate(("user", "assistant"))]
    return tidied(messages_in(turns))


def tidied(messages: list[Message]) -> list[Message]:
    """Without empty messages, and without the space around each text."""
    trimmed = (message | {"content": as_text(message["content"])} for message in messages)
    return [message for message in trimmed if message["content"] or len(message) > 2 or message["role"] == "tool"]


def schemas_in(value: Any) -> list[Any]:
    """Tools, or calls of them."""
    items = jsonable(structured(value), nulls=False)
    items = [structured(each) for each in (items if isinstance(items, list) else [items])]
    return items if all(isinstance(each, dict) for each in items) else []


def tools_in(value: Any) -> list[Any]:
    """Those of a request, as chat templates take them. The Responses API puts a function's fields beside its type."""
    return [
        tool
        if "function" in tool or tool.get("type", "function") != "function"
        else {"type": "function", "function": {key: each for key, each in tool.items() if key != "type"}}
        for tool in schemas_in(value)
    ]


def _from_responses_api(item: dict[str, Any]) -> dict[str, Any]:
    """There, a call and its result are items without a role."""
    if item.get("type") == "function_call":
        function = {"name": item.get("name"), "arguments": item.get("arguments")}
        call = {"type": "function", "id": item.get("call_id"), "function": function}
        return {"role": "assistant", "tool_calls": [call]}
    if item.get("type") == "function_call_output":
        return {"role": "tool", "content": item.get("output"), "tool_call_id": item.get("call_id")}
    return item


def _message(item: dict[str, Any], role: str) -> Message:
    content = next((each for name in ("content", "value") if (each := lookup(item, name)) is not None), None)
    calls = schemas_in(content if role == "function_call" else item.get("tool_calls") or item.get("function_call"))
    message: Message = {"role": _ROLES.get(role, role)}
    message["content"] = "" if calls and role == "function_call" else _text(content, message["role"])
    for call in calls:
        function = call.get("function", call)
        if isinstance(function, dict):
            # OpenAI's API writes the arguments as a string, and chat templates take an object.
            function = function | {"arguments": structured(function.get("arguments", {}))}
        whole = (call if "function" in call else {"type": "function"}) | {"function": function}
        message.setdefault("tool_calls", []).append(whole)
    kept = ("tool_call_id", "name") if message["role"] == "tool" else ("reasoning_content",)
    return message | {name: as_text(item[name]) for name in kept if item.get(name)}


def _text(content: Any, role: str) -> str:
    if not isinstance(content, list | dict):
        return content if isinstance(content, str) else as_text(content)
    items = content if isinstance(content, list) else [content]
    parts = [lookup(part, "text") if isinstance(part, dict) else part for part in items]
    if None not in parts:
        return "\n".join(map(as_text, parts))
    if role != "tool":
        raise Unusable("problem is not only text")
    return json.dumps(jsonable(content), ensure_ascii=False)
