"""Repeats the requests that Prefect's server turns away while its database is busy.

A SQLite transaction that reads and then writes fails at once if another has written in between, and Prefect answers
503. Its Python client tries again, but its UI does not, so a form submitted during a run could be lost.
"""

import asyncio

from starlette.types import ASGIApp, Message, Receive, Scope, Send

_PAUSES = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2)
_UNAVAILABLE = 503


def repeating(app: ASGIApp) -> ASGIApp:
    async def wrapped(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await app(scope, receive, send)
        body: list[Message] = []
        for pause in _PAUSES:
            if await _is_answered(app, scope, _replaying(body, receive), send):
                return None
            await asyncio.sleep(pause)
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
