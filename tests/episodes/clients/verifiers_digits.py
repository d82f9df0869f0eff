"""A task of `verifiers`, run by its own agent. It takes the endpoint and the row, and prints the reward."""

import asyncio
import sys

import verifiers.v1 as vf
from openai import AsyncOpenAI
from verifiers.v1.runtimes import ProgramResult

__all__ = ["Ask"]


class Ask(vf.Harness[vf.HarnessConfig]):
    """The built-in harnesses download their program's packages."""

    NEEDS_CONTAINER = False

    async def launch(self, ctx, trace, runtime, endpoint, secret, mcp_urls, data):
        async with AsyncOpenAI(base_url=endpoint, api_key=secret) as client:
            await client.chat.completions.create(model=ctx.model, messages=[{"role": "user", "content": data.prompt}])
        return ProgramResult(exit_code=0, stdout="", stderr="")


class LastDigit(vf.Task):
    @vf.reward
    async def is_last_digit(self, trace):
        return float(trace.last_reply == self.data.prompt[-1])


async def main(base_url, problem):
    client = {"type": "eval", "base_url": base_url, "api_key_var": "POLICY_KEY"}
    own = {"harness": {"id": "verifiers_digits"}, "runtime": {"type": "subprocess"}}
    agent = vf.make_agent(vf.AgentConfig.model_validate({"model": "policy", "client": client, **own}))
    trace = await agent.run(LastDigit(vf.TaskData(prompt=problem)))
    if trace.errors:
        sys.exit(str(trace.errors))
    print(trace.reward)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
