"""A user's agent as a controller. It runs in a process of its own, and calls the policy through the endpoint."""

import asyncio
import json
import os
import resource
import socket
import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import asdict, dataclass
from typing import Any

from sgpo_core.config.environment import EnvironmentSettings
from sgpo_core.cores import usable_cores
from sgpo_core.episodes.controllers import Reward
from sgpo_core.episodes.endpoint import GAVE_UP, Caller, Endpoint
from sgpo_core.episodes.generate import Generate, OutOfRoom
from sgpo_core.errors import InputError
from sgpo_core.lifetime import END_TREE
from sgpo_core.plugins import UserFunction

_AGENTS_PER_CORE = 32
_LONGEST_RESULT = 2**24
_MOST_DESCRIPTORS = 10240
"""macOS allows no more."""


class AgentFailed(Exception):
    pass


@dataclass(frozen=True)
class Agent:
    endpoint: Endpoint
    host: socket.socket
    seats: asyncio.Semaphore
    timeout_seconds: float

    async def play(self, generate: Generate, problem: str, row: dict[str, Any]) -> str | Reward:
        async with self.seats:
            with self.endpoint.admitting(generate) as caller:
                result = await self._run(caller, row)
        if fault := caller.refusal or (GAVE_UP if caller.waits and "error" not in result else None):
            raise AgentFailed(f"a request failed. {fault}")
        if generate.ran_out and ("error" in result or not generate.conversations):
            raise OutOfRoom(generate.ran_out)
        if "error" in result or not generate.conversations:
            raise AgentFailed(result.get("error", "it never called the model at the base_url that it was given"))
        return Reward(result["reward"]) if "reward" in result else str(result["answer"])

    async def _run(self, caller: Caller, row: dict[str, Any]) -> dict[str, Any]:
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self.host, [b"!"], [theirs.fileno()])
        reader, writer = await asyncio.open_connection(sock=ours, limit=_LONGEST_RESULT)
        try:
            supervisor = json.loads(await reader.readline())["supervisor"]
            writer.write(json.dumps([self.endpoint.url, caller.key, row]).encode() + b"\n")
            ended = asyncio.ensure_future(reader.read())
            try:
                while not ended.done() and (left := self.timeout_seconds - caller.silent_seconds) > 0:
                    await asyncio.wait([ended], timeout=left)
            finally:
                if hangs := not ended.done():
                    with suppress(ProcessLookupError):
                        os.kill(supervisor, END_TREE)
            said = await ended
        finally:
            writer.close()
        if hangs:
            return {"error": f"it was silent for environment.tool_timeout_seconds = {self.timeout_seconds:g}"}
        return dict(json.loads(said)) if said else {"error": "its process ended before it returned"}


@asynccontextmanager
async def running(function: UserFunction, settings: EnvironmentSettings, temperature: float) -> AsyncIterator[Agent]:
    ours, theirs = socket.socketpair()
    unproxied = ",".join(filter(None, ["127.0.0.1", os.environ.get("no_proxy") or os.environ.get("NO_PROXY")]))
    variables = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "no_proxy": unproxied, "NO_PROXY": unproxied}
    command = [sys.executable, "-P", "-m", "sgpo_core.episodes.agent_host", str(os.getpid()), str(theirs.fileno())]
    with theirs:
        # What an agent prints must stay out of a command's JSON.
        host = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=2,
            env=os.environ | variables,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
    try:
        ours.sendall(json.dumps(asdict(function)).encode() + b"\n")
        with ours.makefile() as replies:
            loaded = json.loads(await asyncio.to_thread(replies.readline) or '{"error": "its process ended"}')
        if loaded:
            raise InputError(
                f"environment.agent: cannot load {function.name}(base_url, api_key, row): {loaded['error']}"
            )
        seats = asyncio.Semaphore(min(settings.max_agents or _AGENTS_PER_CORE * usable_cores(), _room_for_agents()))
        async with (endpoint := Endpoint(temperature)).serving():
            yield Agent(endpoint, ours, seats, settings.tool_timeout_seconds)
    finally:
        ours.close()
        host.send_signal(END_TREE)
        host.wait()


def _room_for_agents() -> int:
    """Each holds a few descriptors, and a process usually begins with a limit of 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < (wanted := _MOST_DESCRIPTORS if hard < 0 else min(hard, _MOST_DESCRIPTORS)):
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return max(1, max(soft, wanted) // 4)
