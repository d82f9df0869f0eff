"""One episode's tools and environment. Whatever goes wrong in a call becomes its result."""

import asyncio
import inspect
import json
from collections.abc import Callable
from functools import partial
from math import isfinite
from time import monotonic
from typing import Any

from pydantic_core import to_jsonable_python

from sgpo_core.episodes.chat_format import Call
from sgpo_core.episodes.spec import EnvironmentSpec
from sgpo_core.episodes.threads import EpisodeThread, Overdue
from sgpo_core.episodes.tools import BadCall, checked, methods_of
from sgpo_core.rewards.code.sandbox import SandboxError

PATIENCE_SECONDS = 0.02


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


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


class Toolbox:
    def __init__(self, spec: EnvironmentSpec, quick: QuickCalls) -> None:
        self._spec, self._quick, self._tools = spec, quick, dict(spec.tools)
        self._thread = EpisodeThread(spec.settings.tool_timeout_seconds)
        self._environment: Any = None
        self.calls = 0
        self.errors: list[str] = []

    async def reset(self, row: dict[str, Any]) -> str:
        """Makes the episode's own environment. Returns what that adds to the user's message."""
        assert self._spec.factory is not None
        self._environment = await self._quick.call("__init__", self._thread, self._spec.factory)
        self._tools |= methods_of(self._environment)
        parameters = inspect.signature(self._environment.reset).parameters
        takes_all = any(own.kind is own.VAR_KEYWORD for own in parameters.values())
        given = {name: value for name, value in row.items() if takes_all or name in parameters}
        added = await self._quick.call("reset", self._thread, partial(self._environment.reset, **given))
        if not isinstance(added, str | None):
            raise TypeError(f"reset must return a text or None, not a {type(added).__name__}")
        return added or ""

    async def reward(self) -> float | None:
        if not self._spec.gives_reward or (reward := await self._thread.call(self._environment.get_reward)) is None:
            return None
        if isinstance(reward, str) or not isfinite(reward):
            raise TypeError(f"get_reward must return a finite number, not {reward!r}")
        return float(reward)

    async def result(self, call: Call) -> str:
        self.calls += 1
        try:
            if call.name not in self._tools:
                raise BadCall(f"there is no tool {call.name!r}. The tools are: {', '.join(self._tools)}")
            bound = checked(function := self._tools[call.name], call.arguments)
            # A program has its own limit, which begins when a core is free.
            patient = call.name == "python" and self._spec.runs_programs
            own = partial(function, *bound.args, **bound.kwargs)
            result = await self._quick.call(call.name, self._thread, own, patient)
        except SandboxError:
            raise
        except (BadCall, Overdue) as error:
            return self.refusal(str(error))
        except Exception as error:
            return self.refusal(f"{type(error).__name__}: {error}")
        return (
            json.dumps(result, ensure_ascii=False, default=_plain) if isinstance(result, list | dict) else str(result)
        )

    def as_received(self, call: Call) -> Call:
        """With the arguments that its tool gets, as far as JSON holds them. One that is refused stays as written."""
        try:
            bound = checked(self._tools[call.name], call.arguments).arguments
            typed = {name: bound.get(name, value) for name, value in call.arguments.items()}
            return Call(call.name, to_jsonable_python(typed, fallback=_plain))
        except Exception:
            return call

    def refusal(self, why: str) -> str:
        self.errors.append(message := f"Error: {why}")
        return message

    def close(self) -> None:
        self._thread.close()
