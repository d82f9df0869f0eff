"""OpenAI's chat completions: what a request asks of the policy, and its reply as clients read it."""

import json
import time
from collections.abc import Iterator
from typing import Annotated, Any, Literal
from uuid import uuid4

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, Json, PositiveInt

from sgpo_core.episodes.chat_format import Call
from sgpo_core.episodes.generate import Reply
from sgpo_core.problems.chat import Message

MODEL = "policy"
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("top_p", "repetition_penalty", "typical_p", "n", "best_of"), (1,)),
    **dict.fromkeys(("min_p", "presence_penalty", "frequency_penalty", "min_tokens"), (0,)),
    **dict.fromkeys(("ignore_eos", "use_beam_search"), (False,)),
    **dict.fromkeys(("logit_bias", "bad_words", "allowed_token_ids", "structured_outputs", "functions"), ({}, [])),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
    "top_k": (-1, 0),
    "tool_choice": ("auto", "none"),
    "response_format": ({"type": "text"},),
}
"""Options that change what is sampled, each with the values at which it does not."""


def _text(content: Any) -> Any:
    if not isinstance(content, list):
        return content or ""
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        raise ValueError("only text is supported")
    return "\n".join(part["text"] for part in content)


class _CalledFunction(BaseModel):
    name: str
    arguments: Annotated[Json[dict[str, Any]], BeforeValidator(lambda own: own or "{}")]


class _ToolCall(BaseModel):
    type: Literal["function"] = "function"
    id: str = ""
    function: _CalledFunction


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, BeforeValidator(_text)] = ""
    name: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None


class _Function(BaseModel):
    name: str
    description: str | None = None
    parameters: dict[str, Any] = {"type": "object", "properties": {}}


class _Tool(BaseModel):
    type: Literal["function"]
    function: _Function


class ChatRequest(BaseModel):
    model_config = ConfigDict(extra="allow")

    messages: list[_Message] = Field(min_length=1)
    model: str = MODEL
    tools: list[_Tool] | None = None
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    stop: str | list[str] | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None

    def biasing(self, temperature: float) -> str | None:
        """The first option under which the samples would not be the policy's."""
        given, neutral = self.model_extra or {}, _NEUTRAL | {"temperature": (1, temperature)}
        return next(
            (f"{name}={given[name]!r}" for name in neutral if given.get(name) not in (None, *neutral[name])), None
        )

    def chat(self) -> list[Message]:
        """As chat templates take it."""
        names = {call.id: call.function.name for message in self.messages for call in message.tool_calls or ()}
        chat = []
        for own in self.messages:
            role, name = own.role.replace("developer", "system"), own.name or names.get(own.tool_call_id or "?")
            changes = {"role": role, "name": name, "tool_calls": own.tool_calls or None}
            chat.append(own.model_copy(update=changes).model_dump(exclude_none=True))
        return chat

    def schemas(self) -> list[dict[str, Any]]:
        offered = None if (self.model_extra or {}).get("tool_choice") == "none" else self.tools
        return [own.model_dump(exclude_none=True) for own in offered or ()]

    def completion(self, reply: Reply) -> dict[str, Any]:
        options, calls = self.model_extra or {}, [_as_sent(*own) for own in reply.calls.items()]
        calls = calls[:1] if options.get("parallel_tool_calls") is False else calls
        said = {"content": reply.text or None, "tool_calls": calls} if calls else {"content": reply.text}
        reason = "tool_calls" if calls else "stop" if reply.finished else "length"
        tokens = {"prompt_tokens": reply.prompt_tokens, "completion_tokens": reply.tokens}
        return {
            **{"id": f"chatcmpl-{uuid4().hex}", "object": "chat.completion", "created": int(time.time())},
            "model": self.model,
            "choices": [{"index": 0, "message": {"role": "assistant", **said}, "finish_reason": reason}],
            "usage": tokens | {"total_tokens": sum(tokens.values())},
        }

    def events(self, completion: dict[str, Any]) -> Iterator[str]:
        """The same as a stream. A turn is sampled whole before any of it is sent."""
        [choice], head = completion["choices"], completion | {"object": "chat.completion.chunk", "usage": None}
        calls = [call | {"index": index} for index, call in enumerate(choice["message"].get("tool_calls", ()))]
        said = {
            "index": 0,
            "delta": choice["message"] | ({"tool_calls": calls} if calls else {}),
            "finish_reason": None,
        }
        end = {"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}
        chunks = [head | {"choices": [own]} for own in (said, end)]
        if (self.stream_options or {}).get("include_usage"):
            chunks.append(head | {"choices": [], "usage": completion["usage"]})
        return (f"data: {own}\n\n" for own in (*map(json.dumps, chunks), "[DONE]"))


def _as_sent(call_id: str, call: Call) -> dict[str, Any]:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": call_id, "type": "function", "function": function}
