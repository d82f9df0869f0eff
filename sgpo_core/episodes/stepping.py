"""An environment with `reset` and `step` as a controller: the policy writes plain text, and the environment replies."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from math import isfinite
from typing import Any, NamedTuple

from sgpo_core.episodes.controllers import Reward
from sgpo_core.episodes.generate import Generate, OutOfRoom
from sgpo_core.episodes.threads import EpisodeThread
from sgpo_core.episodes.tools import Function, as_text, taken_by

_NOT_OBSERVED = ("reward", "done", "metadata")


class Session(NamedTuple):
    """One episode's own environment."""

    reset: Callable[[dict[str, Any]], Awaitable[Any]]
    step: Callable[[str], Awaitable[Any]]


async def step_through(
    generate: Generate, problem: str, row: dict[str, Any], *, opened: Callable[[], AbstractAsyncContextManager[Session]]
) -> Reward:
    """The sum of the steps' rewards, as far as the limits let it go."""
    async with opened() as session:
        first = await session.reset(row)
        first = first[0] if isinstance(first, tuple) else first
        messages, total, done = generate.chat_for(f"{problem}\n\n{_shown(first)}".strip()), 0.0, False
        while not done:
            try:
                action = await generate(messages)
            except OutOfRoom:
                if not generate.conversations:
                    raise
                break
            observation, reward, done = _outcome(await session.step(str(action)))
            reply = {"role": "user", "content": generate.shortened(_shown(observation))}
            messages, total = [*messages, {"role": "assistant", "content": action}, reply], total + reward
            generate.conversations[-1].messages.append(reply)
    return Reward(total)


@asynccontextmanager
async def instance_of(factory: Function, seconds: float) -> AsyncIterator[Session]:
    thread = EpisodeThread(seconds)
    try:
        own = await thread.call(factory)
        try:
            yield Session(
                lambda row: thread.call(partial(own.reset, **taken_by(own.reset, row))),
                lambda action: thread.call(partial(own.step, action)),
            )
        finally:
            if hasattr(own, "close"):
                await thread.call(own.close)
    finally:
        thread.close()


def _outcome(result: Any) -> tuple[Any, float, bool]:
    """From a tuple as in Gym or Gymnasium, or a result with a `reward` and a `done` as in OpenEnv."""
    if isinstance(result, tuple) and len(result) in (3, 4, 5):
        observation, reward, done = result[0], result[1], result[2] or (len(result) == 5 and result[3])
    elif "done" in (fields := _fields(result)):
        observation, reward, done = result, fields.get("reward"), fields["done"]
    else:
        raise TypeError(
            f"step must return (observation, reward, done), not {result!r:.200}. As a tool, it needs the hint -> str"
        )
    if reward is not None and (isinstance(reward, str) or not isfinite(reward)):
        raise TypeError(f"a step's reward must be a finite number, not {reward!r}")
    return observation, float(reward or 0), bool(done)


def _shown(observation: Any) -> str:
    if not (fields := _fields(observation)):
        return "" if observation is None or isinstance(observation, Mapping) else as_text(observation)
    if "observation" in fields:
        return _shown(fields["observation"])
    seen = {name: value for name, value in fields.items() if name not in _NOT_OBSERVED}
    return as_text(*seen.values()) if len(seen) == 1 else as_text(seen) if seen else ""


def _fields(result: Any) -> Mapping[str, Any]:
    return result if isinstance(result, Mapping) else getattr(result, "__dict__", {})
