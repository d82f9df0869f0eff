"""HTTP to a vLLM server: an API key, time-outs, bounded retries, and a watch on its health."""

import os
from concurrent.futures import Future
from contextlib import ExitStack, nullcontext
from time import monotonic
from typing import Any

import anyio
import httpx
from anyio.from_thread import start_blocking_portal
from tenacity import AsyncRetrying, retry_if_exception, stop_after_attempt, wait_exponential

from sgpo_core.errors import FirstFailure, InputError, SgpoError

SILENCE_SECONDS = 30
RETRIES = 3
COMPLETIONS = "/v1/completions"
LOAD_ADAPTER = "/v1/load_lora_adapter"
"""The one route that answers in plain text."""
_LONGEST_PAUSE = 4
_CONNECT_SECONDS = 5


class Refused(SgpoError):
    """The server is there, and answered with an error."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class ServerClient:
    """Requests run on an event loop of its own."""

    def __init__(self, url: str, timeout_seconds: float, retries: int, at_once: int, failure: FirstFailure) -> None:
        self._retries, self.failure, self.where = retries, failure, f"The vLLM server at {url}"
        self._key = os.environ.get("VLLM_API_KEY", "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError("VLLM_API_KEY holds characters that no API key has.")
        self.http = httpx.AsyncClient(
            base_url=url,
            # A proxy from the environment cannot reach this host's loopback, and should not see the key.
            mounts=dict.fromkeys(("all://localhost", "all://127.0.0.1", "all://[::1]")),
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=httpx.Timeout(timeout_seconds, connect=_CONNECT_SECONDS),
            # The pool searches all idle connections on every request, so it keeps few.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=8, keepalive_expiry=2),
        )
        self.at_once, self._slots, self._closing = at_once, anyio.Semaphore(at_once), ExitStack()
        self._portal = self._closing.enter_context(start_blocking_portal(name="server"))
        self._closing.callback(self._portal.call, self._portal.stop, True)
        self._closing.callback(self._portal.call, self.http.aclose)
        self._portal.start_task_soon(self._watch)

    def start(self, path: str, body: object = None, retry: bool = True) -> Future[Any]:
        """A GET, or with a body a POST."""
        self.failure.check()
        return self._portal.start_task_soon(self._request, path, body, 1 + (self._retries if retry else 0))

    def call(self, path: str, body: object = None, retry: bool = True) -> Any:
        return self.failure.result_of(self.start(path, body, retry))

    def close(self) -> None:
        self.failure.report(SgpoError("The worker group is closed."))
        self._closing.close()

    async def _request(self, path: str, body: object, tries: int) -> Any:
        retrying = AsyncRetrying(
            retry=retry_if_exception(_may_pass),
            stop=stop_after_attempt(tries),
            wait=wait_exponential(max=_LONGEST_PAUSE),
            reraise=True,
        )
        # A weight sync does not queue behind the samples.
        async with self._slots if path == COMPLETIONS else nullcontext():
            try:
                return await retrying(self._ask, path, body)
            except httpx.TransportError as error:
                raise SgpoError(f"{self.where} does not answer ({_cause(error)}), after {tries} tries.") from None

    async def _ask(self, path: str, body: object) -> Any:
        answer = await self.http.request("GET" if body is None else "POST", path, json=body)
        if answer.is_success:
            return answer.text if path == LOAD_ADAPTER else _json(answer, self.where)
        # A gateway may close the development routes to a key that is right.
        if answer.status_code in (401, 403) and path.startswith("/v1/"):
            raise InputError(f"{self.where} refused the API key. Set VLLM_API_KEY to the server's.")
        text = answer.text.replace(self._key, "…") if self._key else answer.text
        raise Refused(f"{self.where} answered {path} with {answer.status_code}: {text[:500]}", answer.status_code)

    async def _watch(self) -> None:
        """An answer may rightly take many minutes, so a time-out alone would notice a lost server too late."""
        heard, cause = monotonic(), ""
        while monotonic() - heard < SILENCE_SECONDS and not self.failure.done():
            await anyio.sleep(2)
            try:
                answer = await self.http.get("/health", timeout=10)
                cause = f"its health check gives {answer.status_code}"
                heard = heard if answer.is_server_error else monotonic()
            except httpx.TransportError as error:
                cause = _cause(error)
        self.failure.report(SgpoError(f"{self.where} is lost: no sign of life for {SILENCE_SECONDS} s ({cause})."))


def _may_pass(error: BaseException) -> bool:
    if isinstance(error, Refused):
        return error.status == 429 or httpx.codes.is_server_error(error.status)
    return isinstance(error, httpx.TransportError)


def _json(answer: httpx.Response, where: str) -> Any:
    try:
        return answer.json() if answer.content else {}
    except ValueError:
        raise InputError(f"{where} did not answer {answer.url.path} with JSON. Check its address.") from None


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
