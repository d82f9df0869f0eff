"""Tools for a model whose chat template knows none. They are described, called and answered in plain messages."""

import json
from collections.abc import Sequence
from typing import Any

from jinja2 import TemplateError

from sgpo_core.problems.chat import Message
from sgpo_core.problems.prompts.template import templated

_HOW = (
    "You can call these functions:\n{}\n\n"
    'To call one, reply with <tool_call>{{"name": NAME, "arguments": {{...}}}}</tool_call>'
)


def shows_tools(tokenizer: Any, tools: Sequence[Any], variables: dict[str, Any]) -> bool:
    if not tokenizer.chat_template:
        return False
    try:
        chat = [{"role": "user", "content": "?"}]
        texts = {templated(tokenizer, chat, tools=own, **variables) for own in (list(tools), None)}
    except (TemplateError, TypeError):
        return False
    return any(all(tool["function"]["name"] in text for tool in tools) for text in texts) and len(texts) > 1


def describing(messages: Sequence[Message], tools: Sequence[Any]) -> list[Message]:
    """With the tools in the system message."""
    how = _HOW.format("\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools))
    if messages[0]["role"] == "system":
        return [{"role": "system", "content": f"{messages[0]['content']}\n\n{how}"}, *messages[1:]]
    return [{"role": "system", "content": how}, *messages]


def as_users_message(results: Sequence[str]) -> Message:
    return {"role": "user", "content": "\n".join(f"<tool_response>{result}</tool_response>" for result in results)}
