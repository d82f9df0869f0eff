"""How model families write a call of a tool, as templates for transformers' parser of responses."""

import re
from typing import Any

_NAMED = {"function": {"name": "{name}", "arguments": "{content}"}}
_GEMMAS_QUOTE = '<|"|>'
_GEMMAS_NONE = re.compile(r"(?<=[:,\[])None(?=[,\]}])")


def with_nulls(text: str, template: dict[str, Any]) -> str:
    """Gemma's template writes no value as Python does, amid what is otherwise read as JSON."""
    if template != _GEMMA:
        return text
    parts = text.split(_GEMMAS_QUOTE)
    parts[::2] = [_GEMMAS_NONE.sub("null", part) for part in parts[::2]]
    return _GEMMAS_QUOTE.join(parts)


def _format(
    opening: str, closing: str, content: str = "json", transform: Any = _NAMED, **options: Any
) -> dict[str, Any]:
    calls = {"open_pattern": opening, "close_pattern": closing, "repeats": True, "content": content}
    return {"start_anchor": "\0", "fields": {"tool_calls": calls | {"content_args": options, "transform": transform}}}


TAGGED_JSON = _format("<tool_call>", "</tool_call>", transform={"function": "{content}"})
"""Qwen2.5, Qwen3, SmolLM3 and Hermes; also what a model is told to write if its template knows no tools."""

_GEMMA = _format(
    r"<\|tool_call>call:(?P<name>\w*)(?=\W)", r"<tool_call\|>", unquoted_keys=True, string_delims=[[_GEMMAS_QUOTE] * 2]
)

FORMATS = (
    TAGGED_JSON,
    # Qwen3.5, Qwen3-Coder and Nemotron
    _format(
        r"<function=(?P<name>[^>\n]*)>",
        "</function>",
        "xml-inline",
        tag_pattern=r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>",
    ),
    # GLM
    _format(
        r"<tool_call>\s*(?P<name>[^\s<]*)(?=[\s<])",
        "</tool_call>",
        "xml-inline",
        tag_pattern=r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
    ),
    # Llama 3
    _format(r'\{\s*(?:"type":\s*"function",\s*)?"name":\s*"(?P<name>[^"]*)",\s*"parameters":', r"\}\s*\Z"),
    _GEMMA,
    # gpt-oss
    _format(r"to=functions\.(?P<name>\w+)(?:(?!<\|message\|>).){0,80}<\|message\|>", r"<\|call\|>"),
    # Mistral
    _format(r"\[TOOL_CALLS\](?P<name>\w+)(?:\[CALL_ID\]\w+)?\[ARGS\]", r"(?=\[TOOL_CALLS\])"),
)
