"""A client of an OpenEnv server. The makers' own needs an older `mcp` package than ours, and the protocol is small."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from time import monotonic
from typing import Any

import httpx
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed

from sgpo_core.episodes.stepping import Session
from sgpo_core.errors import InputError

_RETRY_SECONDS = 0.05


class ServerFault(Exception):
    pass


class OpenEnvServer:
    def __init__(self, url: str, seconds: float) -> None:
        self._url, self._seconds, self._door, self._sessions = url.rstrip("/"), seconds, asyncio.Lock(), 0
        self._is_local = httpx.URL(url).host in ("localhost", "127.0.0.1", "::1")
        self._field = self._action_field()

    @asynccontextmanager
    async def session(self) -> AsyncIterator[Session]:
        connection = await self._connected()
        self._sessions += 1
        try:
            yield Session(partial(self._ask, connection, "reset"), partial(self._step, connection))
        finally:
            self._sessions -= 1
            await connection.close()

    def _action_field(self) -> str:
        where = f"environment.factory: the OpenEnv server at {self._url}"
        try:
            answer = httpx.get(f"{self._url}/schema", timeout=self._seconds, trust_env=not self._is_local)
            action = answer.raise_for_status().json()["action"]
        except (httpx.HTTPError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{where} gave no schema ({type(error).__name__}: {error}).") from None
        fields = action.get("required") or [name for name in action.get("properties", ()) if name != "metadata"]
        if len(fields) != 1:
            raise InputError(
                f"{where} wants an action with {', '.join(fields) or 'no field'}, and the model writes one text. "
                "Name a class whose `step` makes the action of that text."
            )
        return str(fields[0])

    async def _connected(self) -> ClientConnection:
        """A server has room for so many sessions, by default for one. So the episodes queue."""
        async with self._door:
            address, hopeful_at = f"ws{self._url.removeprefix('http')}/ws", monotonic()
            while monotonic() - hopeful_at < self._seconds:
                connection = await connect(
                    address, proxy=None if self._is_local else True, max_size=2**26, ping_interval=None
                )
                if (await self._exchange(connection, {"type": "state"}))["data"].get("code") != "CAPACITY_REACHED":
                    return connection
                await connection.close()
                await asyncio.sleep(_RETRY_SECONDS)
                hopeful_at = monotonic() if self._sessions else hopeful_at
        raise ServerFault("the OpenEnv server has no room for a session")

    async def _step(self, connection: ClientConnection, text: str) -> Any:
        return await self._ask(connection, "step", {self._field: text})

    async def _ask(self, connection: ClientConnection, kind: str, data: dict[str, Any]) -> Any:
        reply = await self._exchange(connection, {"type": kind, "data": data})
        if reply["type"] != "error":
            return reply["data"]
        if kind == "step" and reply["data"].get("code") == "VALIDATION_ERROR":
            return f"Error: {reply['data']['errors'][0]['msg']}", 0, False
        raise ServerFault(f"the OpenEnv server's {kind} failed: {reply['data'].get('message')}")

    async def _exchange(self, connection: ClientConnection, message: dict[str, Any]) -> Any:
        async with asyncio.timeout(self._seconds):
            # A server that refuses a session says why, and hangs up.
            with suppress(ConnectionClosed):
                await connection.send(json.dumps(message))
            return json.loads(await connection.recv())
