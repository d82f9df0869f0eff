"""An agent of the OpenAI Agents SDK."""

from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool, set_tracing_disabled
from openai import AsyncOpenAI

set_tracing_disabled(True)


@function_tool
def look(text: str) -> str:
    """Gives the last digit."""
    return text[-1]


async def looks(base_url, api_key, row):
    model = OpenAIChatCompletionsModel("policy", AsyncOpenAI(base_url=base_url, api_key=api_key))
    return (await Runner.run(Agent("looker", model=model, tools=[look]), row["problem"])).final_output
