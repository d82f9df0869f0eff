"""Tools for a model whose chat template knows none. They are described, called and answered in plain messages."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from jinja2 import TemplateError

from sgpo_core.problems.chat import Message
from sgpo_core.problems.prompts.template import templated

_HOW = (
    "You can call these functions:\n{}\n\n"
    'To call one, reply with <tool_call>{{"name": NAME, "arguments": {{...}}}}</tool_call>'
)
_SOME_TOOL, _SOME_CALL = "sgpo0tool0", "sgpo0call0"


def shows_tools(tokenizer: Any, tools: Sequence[Any], variables: dict[str, Any]) -> bool:
    if not tokenizer.chat_template:
        return False
    try:
        chat = [{"role": "user", "content": "?"}]
        texts = {templated(tokenizer, chat, tools=own, **variables) for own in (list(tools), None)}
    except (TemplateError, TypeError):
        return False
    return any(all(tool["function"]["name"] in text for tool in tools) for text in texts) and len(texts) > 1


def made_visible(
    messages: list[Message], tools: list[Any], render: Callable[[list[Message], list[Any]], str]
) -> tuple[list[Message], list[Any]]:
    """The chat and its tools, with what the template would leave out written into plain messages."""
    has_calls = any("tool_calls" in message for message in messages)
    if not (tools or has_calls):
        return messages, tools
    marked = [
        each | {"tool_calls": _named(each["tool_calls"], _SOME_CALL)} if "tool_calls" in each else each
        for each in messages
    ]
    text = render(marked, _named(tools, _SOME_TOOL))
    if has_calls and _SOME_CALL not in text:
        messages = list(map(as_plain_message, messages))
    return (describing(messages, tools), []) if tools and _SOME_TOOL not in text else (messages, tools)


def function_of(schema: dict[str, Any]) -> dict[str, Any]:
    """Of a tool or a call, which may or may not be wrapped."""
    return inner if isinstance(inner := schema.get("function"), dict) else schema


def _named(schemas: Sequence[Any], name: str) -> list[Any]:
    renamed = ((each, function_of(each) | {"name": name}) for each in schemas)
    return [function if function_of(each) is each else each | {"function": function} for each, function in renamed]


def as_plain_message(message: Message) -> Message:
    if message["role"] == "tool":
        return as_users_message([message["content"]])
    calls = (json.dumps(function_of(call), ensure_ascii=False) for call in message.get("tool_calls", ()))
    parts = [message["content"], *(f"<tool_call>{call}</tool_call>" for call in calls)]
    return {"role": message["role"], "content": "\n".join(filter(None, parts))}


def describing(messages: Sequence[Message], tools: Sequence[Any]) -> list[Message]:
    """With the tools in the system message."""
    how = _HOW.format("\n".join(json.dumps(function_of(tool), ensure_ascii=False) for tool in tools))
    if messages[0]["role"] == "system":
        return [{"role": "system", "content": f"{messages[0]['content']}\n\n{how}"}, *messages[1:]]
    return [{"role": "system", "content": how}, *messages]


def as_users_message(results: Sequence[str]) -> Message:
    return {"role": "user", "content": "\n".join(f"<tool_response>{result}</tool_response>" for result in results)}
