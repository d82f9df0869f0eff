"""Calls a user's reward function, within a grading process, and checks what it returns."""

import asyncio
import inspect
import re
import reprlib
from collections import defaultdict
from collections.abc import Awaitable, Coroutine, Sequence
from functools import cached_property
from math import isfinite
from statistics import fmean
from traceback import extract_tb
from typing import Any

from sgpo_core.rewards import arguments
from sgpo_core.rewards.grade import Attempt
from sgpo_core.rewards.signatures import Signature

_MAX_MESSAGE = 2000
Reply = dict[str, Any]
"""The `score` of one attempt with any `metrics`, an `error`, or that it `timed_out`."""


class BadResult(TypeError):
    pass


class UsersFunction:
    def __init__(self, signature: Signature, seconds: float, chat: bool | None) -> None:
        signature.require_callable()
        self._signature, self._function, self._seconds = signature, signature.function, seconds
        self._chat = chat
        self.is_async = any(map(inspect.iscoroutinefunction, (self._function, type(self._function).__call__)))

    def score(self, calls: Sequence[Sequence[Attempt]]) -> list[list[Reply]]:
        """A batched function sees each call's attempts together, and never those of two calls."""
        if self.is_async:
            return self._runner.run(_together(map(self._replies, calls)))
        return [_without_a_loop(self._replies(attempts)) for attempts in calls]

    @cached_property
    def _runner(self) -> asyncio.Runner:
        """One loop for all calls, since a client that the function keeps is tied to its first."""
        return asyncio.Runner()

    async def _replies(self, attempts: Sequence[Attempt]) -> list[Reply]:
        if self._signature.convention == "batched":
            return await self._guarded(self._batched(attempts), len(attempts), len(attempts))
        singles = [self._guarded(self._single(attempt), 1, len(attempts)) for attempt in attempts]
        return [reply for [reply] in (await _together(singles) if self.is_async else [await each for each in singles])]

    async def _guarded(self, scores: Awaitable[list[Reply]], count: int, side_by_side: int) -> list[Reply]:
        limit = None
        try:
            if not self.is_async:
                return await scores
            async with asyncio.timeout(self._seconds * side_by_side) as limit:
                return await scores
        except BaseException as error:
            return [{"timed_out": True} if limit and limit.expired() else {"error": describe(error)}] * count

    async def _single(self, attempt: Attempt) -> list[Reply]:
        signature = self._signature
        if signature.convention == "positional":
            return await self._by_position(attempt)
        offered = arguments.by_name(attempt)
        rest = {name: offered[name] for name in arguments.VERL_NAMES} if signature.convention == "verl" else offered
        return [_checked(await self._call(*signature.bind(offered, rest)))]

    async def _by_position(self, attempt: Attempt) -> list[Reply]:
        result = await self._call(arguments.by_position(attempt)[: self._signature.positions], {})
        if result is None and self._signature.is_verifier:
            raise BadResult("it returned None. A verifier that is called by position must return a verdict or a number")
        if isinstance(result, list):
            raise BadResult("it returned a list. A batched function must take `completions` and **kwargs")
        return [_checked(result)]

    async def _batched(self, attempts: Sequence[Attempt]) -> list[Reply]:
        as_chat = arguments.is_chat(attempts[0]) if self._chat is None else self._chat
        logged = defaultdict[str, list[float]](list)

        def log_metric(name: str, value: float) -> None:
            if isfinite(value):
                logged[str(name)].append(float(value))

        bound = self._signature.bind(*arguments.for_trl(attempts, as_chat, log_metric))
        try:
            result = await self._call(*bound)
        except (TypeError, AttributeError) as error:
            if re.search(r"\b(?:list|dict)\b" if as_chat else r"\bstr(?:ing)?\b", str(error)):
                given, other = ("chats", "false") if as_chat else ("texts", "true")
                raise BadResult(f"{describe(error)}. It got {given}; reward.chat={other} changes that") from error
            raise
        scores = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(scores, list | tuple) or len(scores) != len(attempts):
            got = f"a list of {len(scores)}" if isinstance(scores, list | tuple) else reprlib.repr(result)
            raise BadResult(f"it returned {got} for {len(attempts)} completions, and must list a score for each")
        metrics = {"metrics": {name: fmean(values) for name, values in logged.items()}} if logged else {}
        return [_reply(score) | metrics for score in scores]

    async def _call(self, positional: list[Any], named: dict[str, Any]) -> Any:
        result = self._function(*positional, **named)
        if not inspect.isawaitable(result):
            return result
        return await result if self.is_async else self._runner.run(_together([result]))[0]


def describe(error: BaseException) -> str:
    if isinstance(error, BadResult):
        return str(error)
    message = str(error) or ("over reward.memory_mb" if isinstance(error, MemoryError) else "no message")
    theirs = [frame for frame in extract_tb(error.__traceback__) if "sgpo_core" not in frame.filename]
    where = "".join(f" ({frame.filename}, line {frame.lineno})" for frame in theirs[:1] if "<" not in frame.filename)
    return f"{type(error).__name__}: {message}"[:_MAX_MESSAGE] + where


def _reply(result: Any) -> Reply:
    try:
        return _checked(result)
    except BadResult as error:
        return {"error": str(error)}


def _checked(result: Any) -> Reply:
    score = result.get("score", result) if isinstance(result, dict) else result
    if score is None:
        return {"score": None}
    if score in (True, False):
        return {"score": float(bool(score))}
    if isinstance(score, str | bytes) or not hasattr(score, "__float__") or not isfinite(score):
        raise BadResult(f"it returned {reprlib.repr(result)}, and a score must be a finite number, True or False")
    return {"score": float(score)}


async def _together(awaitables: Any) -> list[Any]:
    return list(await asyncio.gather(*awaitables))


def _without_a_loop(coroutine: Coroutine[Any, Any, list[Reply]]) -> list[Reply]:
    """It never waits. A plain function must not find a loop running, or it could not start its own."""
    try:
        coroutine.send(None)
    except StopIteration as done:
        return list(done.value)
    raise AssertionError("only an async function waits")
