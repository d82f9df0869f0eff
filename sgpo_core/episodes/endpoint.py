"""Serves the policy to agents, on loopback. A key stands for one episode, and for no longer than that."""

import asyncio
import json
import secrets
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from time import monotonic

import uvicorn
from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from sgpo_core.episodes.chat_completions import MODEL, ChatRequest
from sgpo_core.episodes.generate import Generate, OutOfRoom
from sgpo_core.errors import InputError

MAX_REQUEST_BYTES = 4 * 2**20
GAVE_UP = "It did not wait for a reply. Raise its client's time-out, since the sampler may be busy."


@dataclass
class Caller:
    generate: Generate
    key: str = field(default_factory=lambda: f"sgpo-{secrets.token_urlsafe(24)}")
    refusal: str | None = None
    """Of its first bad request. An agent may catch that, but its episode is then no fair trial of the policy."""
    answered_at: float = field(default_factory=monotonic)

    @property
    def silent_seconds(self) -> float:
        """The time that it waits for the policy is not its own."""
        return 0 if self.waits else monotonic() - self.answered_at

    @property
    def waits(self) -> bool:
        return not all(call.done() for call in self.generate.running)


class Endpoint:
    def __init__(self, temperature: float) -> None:
        self._temperature, self._callers = temperature, dict[str, Caller]()
        self._socket = socket.create_server(("127.0.0.1", 0), backlog=4096)
        self.url = f"http://127.0.0.1:{self._socket.getsockname()[1]}/v1"

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        routes = [Route("/v1/models", self._models), Route("/v1/{route:path}", self._complete, methods=["POST"])]
        app = Starlette(routes=routes, exception_handlers={HTTPException: _as_error})
        options = {"log_config": None, "access_log": False, "lifespan": "off", "timeout_graceful_shutdown": 1}
        # A connection that the server closed just as an agent used it again would fail that agent.
        server = uvicorn.Server(uvicorn.Config(app, timeout_keep_alive=3600, ws="none", **options))  # type: ignore[arg-type]
        served = asyncio.create_task(server.serve([self._socket]))
        try:
            yield
        finally:
            server.should_exit = True
            await served

    @contextmanager
    def admitting(self, generate: Generate) -> Iterator[Caller]:
        caller = Caller(generate)
        self._callers[caller.key] = caller
        try:
            yield caller
        finally:
            del self._callers[caller.key]

    async def _models(self, request: Request) -> Response:
        self._caller(request)
        return _json({"object": "list", "data": [{"id": MODEL, "object": "model", "created": 0, "owned_by": "sgpo"}]})

    async def _complete(self, request: Request) -> Response:
        caller = self._caller(request)
        try:
            asked = await self._read(request)
            limit = asked.max_completion_tokens or asked.max_tokens
            # Its episode may have ended while the request arrived.
            reply = await self._caller(request).generate.reply(asked.chat(), asked.schemas(), limit, asked.stop or ())
        except ClientDisconnect:
            return Response()
        except OutOfRoom as error:
            raise HTTPException(400, f"The episode is cut off: {error}.") from None
        except InputError as error:
            caller.refusal = caller.refusal or str(error)
            raise HTTPException(400, str(error)) from None
        if await request.is_disconnected():
            caller.refusal = caller.refusal or GAVE_UP
        caller.answered_at, completion = monotonic(), asked.completion(reply)
        if asked.stream:
            return Response("".join(asked.events(completion)), media_type="text/event-stream")
        return _json(completion)

    def _caller(self, request: Request) -> Caller:
        if not (caller := self._callers.get(request.headers.get("authorization", "").removeprefix("Bearer "))):
            raise HTTPException(401, "This key is not that of a running episode.")
        return caller

    async def _read(self, request: Request) -> ChatRequest:
        if (route := request.path_params["route"]) != "chat/completions":
            raise InputError(f"Only /v1/chat/completions is served, not /v1/{route}. Have the client use that API.")
        body = bytearray()
        async for part in request.stream():
            if len(body := body + part) > MAX_REQUEST_BYTES:
                raise InputError(f"A request may have {MAX_REQUEST_BYTES // 2**20} MiB.")
        try:
            asked = ChatRequest.model_validate_json(body)
        except ValidationError as error:
            first = error.errors()[0]
            raise InputError(f"The request's {'.'.join(map(str, first['loc'])) or 'body'}: {first['msg']}.") from None
        if option := asked.biasing(self._temperature):
            raise InputError(f"{option[:200]} would bias training, so leave it out. The recipe decides how to sample.")
        return asked


def _json(content: object, status: int = 200) -> Response:
    return Response(json.dumps(content), status, media_type="application/json")


async def _as_error(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return _json({"error": {"message": error.detail, "type": "invalid_request_error"}}, error.status_code)
