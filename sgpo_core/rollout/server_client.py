"""HTTP to a vLLM server: an API key, time-outs, bounded retries, and a watch on its health."""

import asyncio
import os
import threading
from concurrent.futures import Future
from contextlib import nullcontext
from time import monotonic
from typing import Any

import httpx

from sgpo_core.errors import FirstFailure, InputError, SgpoError

SILENCE_SECONDS = 30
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
        self.at_once, self._slots, self._loop = at_once, asyncio.Semaphore(at_once), asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="server", daemon=True)
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self._watch(), self._loop)

    def start(self, path: str, body: object = None, retry: bool = True) -> Future[Any]:
        """A GET, or with a body a POST."""
        self.failure.check()
        return asyncio.run_coroutine_threadsafe(self._request(path, body, self._retries if retry else 0), self._loop)

    def call(self, path: str, body: object = None, retry: bool = True) -> Any:
        return self.failure.result_of(self.start(path, body, retry))

    def close(self) -> None:
        self.failure.report(SgpoError("The worker group is closed."))
        asyncio.run_coroutine_threadsafe(self._wind_up(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _wind_up(self) -> None:
        cancelled = [task for task in asyncio.all_tasks() if task is not asyncio.current_task() and task.cancel()]
        await asyncio.gather(*cancelled, return_exceptions=True)
        await self.http.aclose()

    async def _request(self, path: str, body: object, retries: int) -> Any:
        where = self.where
        # A weight sync does not queue behind the samples.
        async with self._slots if path == COMPLETIONS else nullcontext():
            for attempt in range(retries + 1):
                if attempt:
                    await asyncio.sleep(min(2 ** (attempt - 1), _LONGEST_PAUSE))
                try:
                    answer = await self.http.request("GET" if body is None else "POST", path, json=body)
                except httpx.TransportError as error:
                    failure = SgpoError(f"{where} does not answer ({_cause(error)}), after {attempt + 1} tries.")
                else:
                    if answer.is_success:
                        return answer.text if path == LOAD_ADAPTER else _json(answer, where)
                    # A gateway may close the development routes to a key that is right.
                    if answer.status_code in (401, 403) and path.startswith("/v1/"):
                        raise InputError(f"{where} refused the API key. Set VLLM_API_KEY to the server's.")
                    text = answer.text.replace(self._key, "…") if self._key else answer.text
                    status = answer.status_code
                    failure = Refused(f"{where} answered {path} with {status}: {text[:500]}", status)
                    if status != 429 and not answer.is_server_error:
                        raise failure
        raise failure

    async def _watch(self) -> None:
        """An answer may rightly take many minutes, so a time-out alone would notice a lost server too late."""
        heard, cause = monotonic(), ""
        while monotonic() - heard < SILENCE_SECONDS and not self.failure.done():
            await asyncio.sleep(2)
            try:
                answer = await self.http.get("/health", timeout=10)
                cause = f"its health check gives {answer.status_code}"
                heard = heard if answer.is_server_error else monotonic()
            except httpx.TransportError as error:
                cause = _cause(error)
        self.failure.report(SgpoError(f"{self.where} is lost: no sign of life for {SILENCE_SECONDS} s ({cause})."))


def _json(answer: httpx.Response, where: str) -> Any:
    try:
        return answer.json() if answer.content else {}
    except ValueError:
        raise InputError(f"{where} did not answer {answer.url.path} with JSON. Check resources.server.") from None


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
