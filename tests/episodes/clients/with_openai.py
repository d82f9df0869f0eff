"""Agents as users of the `openai` package write them."""

import asyncio
import json
import os

import openai

LOOK = {"name": "look", "parameters": {"type": "object", "properties": {"text": {"type": "string"}}}}


def looks(base_url, api_key, row):
    """It streams, and answers all the calls of a turn."""
    os.environ.update(OPENAI_BASE_URL=base_url, OPENAI_API_KEY=api_key)
    [model] = openai.models.list()
    messages = [{"role": "user", "content": [{"type": "text", "text": row["problem"]}]}]
    asked = {"model": model.id, "tools": [{"type": "function", "function": LOOK}], "temperature": 1}
    while True:
        with openai.chat.completions.stream(messages=messages, stream_options={"include_usage": True}, **asked) as sent:
            completion = sent.get_final_completion()
        assert completion.usage.completion_tokens > 0
        if not (message := completion.choices[0].message).tool_calls:
            return message.content
        messages.append(message)
        for call in message.tool_calls:
            result = json.loads(call.function.arguments).get("text", "")[-1:]
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


async def limits_its_calls(base_url, api_key, row):
    client = openai.AsyncOpenAI(base_url=base_url, api_key=api_key)
    asked = {"model": "any", "messages": [{"role": "user", "content": row["problem"]}]}
    own = ({"max_tokens": 2}, {"max_completion_tokens": 3}, {"stop": ["c!"]})
    replies = await asyncio.gather(*(client.chat.completions.create(**asked, **each) for each in own))
    return json.dumps([[each.choices[0].message.content, each.choices[0].finish_reason] for each in replies])
