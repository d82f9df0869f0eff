"""A judge behind an OpenAI-compatible API."""

import asyncio
import os
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import openai

from sgpo_core.config.judge import JudgeSettings
from sgpo_core.errors import InputError, SgpoError
from sgpo_core.rewards.grade import Attempt, Failure, Score
from sgpo_core.rewards.rubric import question_for, reply_format, score_in
from sgpo_core.rewards.verdict_cache import VerdictCache
from sgpo_core.store.digests import digest

# No other answer would fare better after one of these.
_REFUSALS = (openai.AuthenticationError, openai.PermissionDeniedError, openai.NotFoundError)


class Judge:
    def __init__(self, settings: JudgeSettings, verdicts: Path | None) -> None:
        self._settings, self._key = settings, os.environ.get(settings.key_variable, "").strip()
        # A server of one's own may need no key, but the client wants one.
        self._client = openai.AsyncOpenAI(
            base_url=settings.url,
            api_key=self._key or "unset",
            max_retries=settings.retries,
            timeout=settings.timeout_seconds,
        )
        self._cache = VerdictCache(verdicts and verdicts / digest(settings.identity()))
        self._slots, self._loop = asyncio.Semaphore(settings.concurrency), asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="sgpo-judge", daemon=True)
        self._thread.start()
        self._open: dict[str, Future[Score]] = {}
        self._lock = threading.Lock()
        self._fatal: SgpoError | None = None

    def require_key(self) -> None:
        if not self._key and self._settings.changed("key_variable"):
            raise InputError(f"reward.judge.key_variable names {self._settings.key_variable}, which is not set.")

    def submit(self, attempts: Sequence[Attempt]) -> list[Future[Score]]:
        return [self._submit(attempt) for attempt in attempts]

    def close(self) -> None:
        asyncio.run_coroutine_threadsafe(self._give_up(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _give_up(self) -> None:
        for request in (requests := asyncio.all_tasks() - {asyncio.current_task()}):
            request.cancel()
        await asyncio.gather(*requests, return_exceptions=True)
        await self._client.close()

    def _submit(self, attempt: Attempt) -> Future[Score]:
        key = digest(question := question_for(attempt, self._settings))
        with self._lock:
            if (known := self._cache.get(key)) is not None:
                (future := Future[Score]()).set_result(known)
                return future
            if key not in self._open:
                self._open[key] = asyncio.run_coroutine_threadsafe(
                    self._score(key, question, attempt.described), self._loop
                )
            return self._open[key]

    async def _score(self, key: str, question: str, problem: str) -> Score:
        try:
            async with self._slots:
                score = score_in(self._without_key(await self._ask(question)), self._settings)
            with self._lock:
                self._cache.add(key, score)
            return score
        except (openai.APIError, ValueError) as error:
            return Failure(self._without_key(f"The judge failed on {problem}: {error}")[:2000])
        finally:
            with self._lock:
                del self._open[key]

    async def _ask(self, question: str) -> str:
        if self._fatal:
            raise self._fatal
        settings = self._settings
        try:
            reply: Any = await self._client.chat.completions.create(
                model=settings.model or "",
                messages=[{"role": "user", "content": question}],
                extra_body={"response_format": reply_format(settings)} | settings.options,
            )
        except _REFUSALS as error:
            advice = f"Check reward.judge.url, reward.judge.model and the key in {settings.key_variable}."
            self._fatal = InputError(self._without_key(f"The judge at {settings.url} refused: {error}. {advice}"))
            raise self._fatal from None
        except openai.APIConnectionError as error:
            if isinstance(error, openai.APITimeoutError):
                raise ValueError("it ran past reward.judge.timeout_seconds") from None
            self._fatal = SgpoError(f"The judge at {settings.url} cannot be reached. The same command resumes the run.")
            raise self._fatal from None
        try:
            [choice] = reply.choices
            text, is_cut_off = str(choice.message.content), choice.finish_reason == "length"
        except (AttributeError, TypeError, ValueError):
            raise ValueError(f"its reply is no chat completion: {self._without_key(str(reply))[:200]!r}") from None
        if is_cut_off:
            raise ValueError("its reply was cut off. Raise max_tokens in reward.judge.options")
        return text

    def _without_key(self, message: str) -> str:
        """A server may quote it."""
        return message.replace(self._key, "[key]") if self._key else message
