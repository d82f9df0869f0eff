"""A judge behind an OpenAI-compatible API."""

import os
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import anyio
import openai
from anyio.from_thread import start_blocking_portal

from sgpo_core.config.judge import JudgeSettings
from sgpo_core.errors import InputError, SgpoError
from sgpo_core.rewards.grade import Attempt, Failure, Score, done
from sgpo_core.rewards.health import STRAY_FAILURES
from sgpo_core.rewards.rubric import question_for, reply_format, score_in
from sgpo_core.store.digests import digest
from sgpo_core.store.verdicts import VerdictCache

# No other answer would fare better after one of these.
_REFUSALS = (openai.AuthenticationError, openai.PermissionDeniedError, openai.NotFoundError)
_OUTAGES = (TimeoutError, openai.APITimeoutError, openai.RateLimitError, openai.InternalServerError)
# Other failures may come from the answers, such as the several long ones to a hard problem.
_FAILURES_IN_A_ROW = 64
# A shorter key is a dummy, and may be any part of a message.
_SHORTEST_KEY = 8
_PLAIN_HEADERS = {"Accept", "Content-Type", "User-Agent"}


def key_variable(settings: JudgeSettings) -> str | None:
    """OpenAI's key goes only to OpenAI, unless the user names it."""
    return settings.key_variable or ("OPENAI_API_KEY" if _is_openai(settings) else None)


def _is_openai(settings: JudgeSettings) -> bool:
    url = urlsplit(settings.url or "")
    return url.scheme == "https" and f".{url.hostname}".endswith(".api.openai.com")


class Judge:
    def __init__(self, settings: JudgeSettings, verdicts: Path | None, gives_up: bool) -> None:
        """If it `gives_up`, a judge that has stopped answering ends the run at once."""
        self._settings, self._gives_up, self._variable = settings, gives_up, key_variable(settings)
        self._key = os.environ.get(self._variable or "", "").strip()
        # A server of one's own may need no key, but the client wants one.
        key = self._key or "unset"
        self._client = openai.AsyncOpenAI(
            base_url=settings.url, api_key=key, max_retries=settings.retries, timeout=settings.timeout_seconds
        )
        # The client takes further headers from the environment, and those are meant for OpenAI too.
        ambient = set() if _is_openai(settings) else self._client.default_headers.keys() - _PLAIN_HEADERS
        self._headers: dict[str, Any] = dict.fromkeys(ambient, openai.omit) | {"Authorization": f"Bearer {key}"}
        self._cache = VerdictCache(verdicts and verdicts / digest(settings.identity()))
        self._resources = ExitStack()
        self._portal = self._resources.enter_context(start_blocking_portal())
        self._resources.callback(self._portal.call, self._portal.stop, True)
        self._resources.enter_context(self._portal.wrap_async_context_manager(self._client))
        self._slots = anyio.Semaphore(settings.concurrency)
        self._open: dict[str, Future[Score]] = {}
        self._submitting = threading.Lock()
        self._failures = self._outages = 0
        """Since the last verdict."""
        self._fatal: SgpoError | None = None

    def require_key(self) -> None:
        if self._variable and not self._key:
            raise InputError(f"The judge's key is read from {self._variable}, which is not set.")

    def submit(self, attempts: Sequence[Attempt]) -> list[Future[Score]]:
        return [self._submit(attempt) for attempt in attempts]

    def close(self) -> None:
        for request in list(self._open.values()):
            request.cancel()
        self._resources.close()

    def _submit(self, attempt: Attempt) -> Future[Score]:
        if (question := question_for(attempt, self._settings)) is None:
            return done(0.0)
        key = digest(question)
        with self._submitting:
            if request := self._open.get(key):
                return request
            if (known := self._cache.get(key)) is not None:
                return done(known)
            request = self._open[key] = self._portal.start_task_soon(self._score, key, question, attempt.described)
        request.add_done_callback(lambda _: self._open.pop(key))
        return request

    async def _score(self, key: str, question: str, problem: str) -> Score:
        async with self._slots:
            if self._fatal:
                raise self._fatal
            try:
                # The client's own limit is for each read, which a reply that trickles in never reaches.
                with anyio.fail_after(self._settings.timeout_seconds):
                    score = await self._ask(question)
            except (openai.APIError, TimeoutError, ValueError, RecursionError) as error:
                failure = self._failure(error, problem)
                if self._fatal:
                    raise self._fatal from None
                return failure
        self._failures = self._outages = 0
        self._cache.add(key, score)
        return score

    async def _ask(self, question: str) -> float:
        settings = self._settings
        reply: Any = await self._client.chat.completions.create(
            model=settings.model or "",
            messages=[{"role": "user", "content": question}],
            extra_body={"response_format": reply_format(settings)} | settings.options,
            extra_headers=self._headers,
        )
        try:
            [choice] = reply.choices
            text, is_cut_off = str(choice.message.content), choice.finish_reason == "length"
        except (AttributeError, TypeError, ValueError):
            raise ValueError(f"its reply is no chat completion: {reply!r}") from None
        if is_cut_off:
            raise ValueError("its reply was cut off. Raise max_tokens in reward.judge.options")
        if (score := score_in(text, settings)) is None:
            raise ValueError(f'its reply is no JSON object with a "score" from 0 to {settings.scale}: {text!r}')
        return score

    def _failure(self, error: Exception, problem: str) -> Failure:
        """Also notes whether the run must end."""
        judge, cause = f"The judge at {self._settings.url}", self._cause(error)
        self._failures += 1
        self._outages += isinstance(error, _OUTAGES)
        is_down = self._outages >= max(self._settings.concurrency, STRAY_FAILURES + 1)
        if isinstance(error, _REFUSALS):
            key = f"the key in {self._variable}" if self._variable else "reward.judge.key_variable, if it needs a key"
            self._fatal = InputError(f"{judge} refused: {cause}. Check reward.judge.url, reward.judge.model and {key}.")
        elif isinstance(error, openai.APIConnectionError) and not isinstance(error, _OUTAGES):
            self._fatal = SgpoError(f"{judge} cannot be reached. The same command resumes the run.")
        elif self._gives_up and (is_down or self._failures >= _FAILURES_IN_A_ROW):
            self._fatal = SgpoError(
                f"{judge} failed {self._failures} times in a row. The same command resumes the run. Last, {cause}"
            )
        return Failure(f"The judge failed on {problem}: {cause}")

    def _cause(self, error: Exception) -> str:
        if isinstance(error, TimeoutError | openai.APITimeoutError):
            return "it ran past reward.judge.timeout_seconds"
        if isinstance(error, RecursionError):
            return "its reply is nested too deeply to be read"
        # A server may quote the key.
        return (str(error).replace(self._key, "[key]") if len(self._key) >= _SHORTEST_KEY else str(error))[:500]
