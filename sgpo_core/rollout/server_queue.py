"""Samples on a vLLM server, with one HTTP request for each."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import count
from time import perf_counter
from typing import Any

from sgpo_core.cost.work import decoding_work
from sgpo_core.errors import InputError, SgpoError
from sgpo_core.rollout.sample_queue import SampleQueue, Usage
from sgpo_core.rollout.sampler import Decoding, Request, Rollout, longest_first, vllm_options
from sgpo_core.rollout.server_client import COMPLETIONS, ServerClient

# The server would otherwise fill these in from the model's own defaults.
_NO_MODEL_DEFAULTS = {"top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
_AS_TOKEN_IDS = {"return_token_ids": True, "return_tokens_as_token_ids": True}
# A server takes no more. Any others are looked for once it has answered.
_MOST_STOPS = 4
_AS_WE_DECODE = {"skip_special_tokens": False, "spaces_between_special_tokens": False}


class ServerQueue(SampleQueue):
    def __init__(self, client: ServerClient, model: str, context: int, require_unchanged: Callable[[], None]) -> None:
        self._client, self._context, self._require_unchanged = client, context, require_unchanged
        self.slots, self.usage, self.model = client.at_once, Usage(None), model
        self.version = 0
        """A server does not say where in an answer its weights changed, so all tokens get the version at the start."""
        self._numbers, self._lock, self._since = count(), threading.Lock(), 0.0
        self._open: set[Future[Any]] = set()
        client.failure.add_done_callback(lambda _: self._cancel_all())

    def submit(self, requests: Sequence[Request], decoding: Decoding) -> list[list[Future[Rollout]]]:
        numbered, groups = {next(self._numbers): request for request in requests}, {}
        for number, request in longest_first(numbered).items():
            own = replace(decoding, max_tokens=request.limit(decoding))
            if (needed := len(request.prompt) + own.max_tokens) > self._context:
                raise InputError(f"{self._client.where} fits {self._context} tokens. Give it --max-model-len {needed}.")
            body = {"model": self.model, "prompt": list(request.prompt)} | _NO_MODEL_DEFAULTS | _AS_TOKEN_IDS
            if decoding.stop_strings:
                body |= {"stop": list(decoding.stop_strings.strings[:_MOST_STOPS])} | _AS_WE_DECODE
            groups[number] = [
                self._start(body | options, partial(self._rollout, number, index, own, self.version))
                for index, options in enumerate(vllm_options(request, decoding))
            ]
        return [groups[number] for number in numbered]

    def confirm(self) -> None:
        self._require_unchanged()

    def _start(self, body: dict[str, Any], read: Callable[[Any], Rollout]) -> Future[Rollout]:
        rollout: Future[Rollout] = Future()
        answer = self._client.start(COMPLETIONS, body)
        with self._lock:
            self._since = self._since if self._open else perf_counter()
            self._open.add(answer)
        answer.add_done_callback(partial(self._finish, rollout, read))
        rollout.add_done_callback(lambda _: answer.cancel())
        return rollout

    def _finish(self, rollout: Future[Rollout], read: Callable[[Any], Rollout], answer: Future[Any]) -> None:
        with self._lock:
            self._open.remove(answer)
            since, self._since = self._since, perf_counter()
            self.usage = Usage(None, self.usage.seconds + self._since - since)
        with suppress(InvalidStateError):
            try:
                self._client.failure.check()
                rollout.set_result(read(answer.result()))
            except Exception as error:
                rollout.set_exception(error)

    def _cancel_all(self) -> None:
        for answer in self._open.copy():
            answer.cancel()

    def _rollout(self, number: int, index: int, decoding: Decoding, version: int, answer: dict[str, Any]) -> Rollout:
        [choice], usage = answer["choices"], answer["usage"]
        tokens, stopped = choice["token_ids"], choice["finish_reason"] == "stop"
        if not stopped and len(tokens) < decoding.max_tokens:
            raise SgpoError(
                f"{self._client.where} ended a sample after {len(tokens)} of {decoding.max_tokens} tokens "
                f"({choice['finish_reason']}). If the model's own limit did that, give it --generation-config vllm."
            )
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        work = decoding_work(usage["prompt_tokens"], cached, len(tokens))
        # One pass may draw several tokens.
        end = decoding.stop_strings.end(tokens) if decoding.stop_strings else None
        tokens, logprobs = tokens[:end], choice["logprobs"]["token_logprobs"][:end]
        return Rollout(number, index, tokens, logprobs, stopped or bool(end), [version] * len(tokens), work)
