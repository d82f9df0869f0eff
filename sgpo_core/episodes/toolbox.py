"""One episode's tools and environment. Whatever goes wrong in a call becomes its result."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import isfinite
from time import monotonic
from typing import Any, NamedTuple

from pydantic_core import to_jsonable_python

from sgpo_core.config.environment import EnvironmentSettings
from sgpo_core.episodes.chat_format import Call, ChatFormat
from sgpo_core.episodes.threads import EpisodeThread, Overdue
from sgpo_core.episodes.tools import BadCall, Function, ToolFault, as_text, checked, methods_of, plain, taken_by
from sgpo_core.problems.chat import Message
from sgpo_core.rewards.code.sandbox import SandboxError

PATIENCE_SECONDS = 0.02


class Kit(NamedTuple):
    """What each episode's toolbox is made of."""

    tools: Mapping[str, Function]
    factory: Function | None
    """Of a class whose methods are further tools."""
    schemas: Sequence[dict[str, Any]]


class QuickCalls:
    """Those under way of the functions that were quick last time. The sampler waits a moment for them."""

    def __init__(self) -> None:
        self.running: set[asyncio.Future[Any]] = set()
        self._slow: set[str] = set()

    async def call(self, name: str, thread: EpisodeThread, function: Callable[[], Any], patient: bool = False) -> Any:
        started, task = monotonic(), asyncio.ensure_future(thread.call(function, patient))
        if name not in self._slow:
            self.running.add(task)
        try:
            return await task
        finally:
            self.running.discard(task)
            (self._slow.add if monotonic() - started > PATIENCE_SECONDS else self._slow.discard)(name)


class Toolbox:
    def __init__(self, kit: Kit, limits: EnvironmentSettings, quick: QuickCalls) -> None:
        self._kit, self.limits, self._quick, self._tools = kit, limits, quick, dict(kit.tools)
        self._thread = EpisodeThread(limits.tool_timeout_seconds)
        self._environment: Any = None
        self.calls = 0
        self.errors: list[str] = []

    async def reset(self, row: dict[str, Any]) -> str:
        """Makes the episode's own environment. Returns what that adds to the user's message."""
        if self._kit.factory is None:
            return ""
        self._environment = await self._quick.call("__init__", self._thread, self._kit.factory)
        self._tools |= methods_of(self._environment)
        given = taken_by(self._environment.reset, row)
        added = await self._quick.call("reset", self._thread, partial(self._environment.reset, **given))
        if not isinstance(added, str | None):
            raise TypeError(f"reset must return a text or None, not a {type(added).__name__}")
        return added or ""

    async def reward(self) -> float | None:
        get_reward = getattr(self._environment, "get_reward", None)
        if not get_reward or (reward := await self._thread.call(get_reward)) is None:
            return None
        if isinstance(reward, str) or not isfinite(reward):
            raise TypeError(f"get_reward must return a finite number, not {reward!r}")
        return float(reward)

    async def results(self, turn: str, chat: ChatFormat, messages: list[Message]) -> list[tuple[str, str]]:
        """Of a turn's calls, each with its tool's name. The turn and its results are added to the messages."""
        names = [own["function"]["name"] for own in self._kit.schemas]
        try:
            calls = chat.calls_in(turn)
            results = [(call.name, await self._result(call)) for call in calls]
        except BadCall as error:
            calls, results = [], [(names[0], self.refuse_malformed(error))]
        results = [(name, chat.shortened(result, self.limits.max_tool_tokens)) for name, result in results]
        messages.append(chat.message(turn, [*map(self._as_received, calls)]))
        messages += [{"role": "tool", "name": name, "content": result} for name, result in results]
        # A name that the model made up must not reach the template, where it would count as markup.
        return [(name if name in names else names[0], result) for name, result in results]

    def refuse_malformed(self, error: BadCall) -> str:
        self.calls += 1
        return self._refusal(str(error))

    def close(self) -> None:
        self._thread.close()

    async def _result(self, call: Call) -> str:
        self.calls += 1
        try:
            if call.name not in self._tools:
                raise BadCall(f"there is no tool {call.name!r}. The tools are: {', '.join(self._tools)}")
            bound = checked(function := self._tools[call.name], call.arguments)
            # A program has its own limit, which begins when a core is free.
            patient = call.name == "python" and "python" in self.limits.tools
            own = partial(function, *bound.args, **bound.kwargs)
            result = await self._quick.call(call.name, self._thread, own, patient)
        except (SandboxError, ToolFault):
            raise
        except (BadCall, Overdue) as error:
            return self._refusal(str(error))
        except Exception as error:
            return self._refusal(f"{type(error).__name__}: {error}")
        return as_text(result)

    def _as_received(self, call: Call) -> Call:
        """With the arguments that its tool gets, as far as JSON holds them. One that is refused stays as written."""
        try:
            bound = checked(self._tools[call.name], call.arguments).arguments
            typed = {name: bound.get(name, value) for name, value in call.arguments.items()}
            return Call(call.name, to_jsonable_python(typed, fallback=plain))
        except Exception:
            return call

    def _refusal(self, why: str) -> str:
        self.errors.append(message := f"Error: {why}")
        return message
