"""Repeats the requests that Prefect's server turns away while its database is busy.

A SQLite transaction that reads and then writes fails at once if another has written in between, and Prefect answers
503. Its Python client tries again, but its UI does not, so a form submitted during a run could be lost.
"""

import asyncio

from starlette.types import ASGIApp, Message, Receive, Scope, Send

_REPEATS, _PAUSE_SECONDS = 100, 0.05
_UNAVAILABLE = 503


def repeating(app: ASGIApp) -> ASGIApp:
    turn = asyncio.Lock()

    async def wrapped(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await app(scope, receive, send)
        body: list[Message] = []
        if await _is_answered(app, scope, _replaying(body, receive), send):
            return None
        # One at a time, or the repeats would turn each other away.
        async with turn:
            for _ in range(_REPEATS):
                if await _is_answered(app, scope, _replaying(body, receive), send):
                    return None
                await asyncio.sleep(_PAUSE_SECONDS)
        return await app(scope, _replaying(body, receive), send)

    return wrapped


def _replaying(heard: list[Message], receive: Receive) -> Receive:
    again = list(heard)

    async def replay() -> Message:
        if again:
            return again.pop(0)
        heard.append(message := await receive())
        return message

    return replay


async def _is_answered(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> bool:
    refused = False

    async def unless_refused(message: Message) -> None:
        nonlocal refused
        refused = refused or message.get("status") == _UNAVAILABLE
        if not refused:
            await send(message)

    try:
        await app(dict(scope), receive, unless_refused)
    except Exception:
        # Starlette raises the database's error again once it has answered.
        if not refused:
            raise
    return not refused
