"""A teacher on a vLLM server."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from sgpo_core.config.defaults import MAX_SAMPLES
from sgpo_core.cost.work import Work, work_after
from sgpo_core.errors import FirstFailure, InputError, SgpoError
from sgpo_core.rollout.served_model import ServedModel
from sgpo_core.rollout.server_client import COMPLETIONS, RETRIES, ServerClient
from sgpo_core.training.groups import TEACHERS_CHOICES, Lesson

if TYPE_CHECKING:
    from sgpo_core.training.packing import Example

_TIMEOUT_SECONDS = 600


@dataclass(frozen=True)
class ServerTeacher:
    url: str
    folder: str
    hub_name: str | None
    vocabulary: int

    def check(self, context: int) -> None:
        with self._connected() as (client, served):
            if served.max_model_len < context:
                raise InputError(
                    f"{client.where} fits {served.max_model_len} tokens, and a prompt with its answer may have "
                    f"{context}. Lower data.max_prompt_tokens, or raise the server's --max-model-len."
                )

    def lessons(self, examples: Sequence["Example"]) -> tuple[list[Lesson], Work]:
        """vLLM scores a whole prompt, and takes none of it from its prefix cache."""
        texts, width = [[*own.prompt, *own.completion] for own in examples], min(TEACHERS_CHOICES, self.vocabulary)
        with self._connected() as (client, served):
            body = {"model": served.id, "max_tokens": 1, "prompt_logprobs": width}
            asked = [client.start(COMPLETIONS, body | {"prompt": tokens}) for tokens in texts]
            # An answer is far larger than its lesson, so each is let go once it has been read.
            lessons = [_lesson(own, client.failure.result_of(asked.pop(0)), width) for own in examples]
        if not all(np.isfinite(own.logprobs).all() and np.isfinite(own.choice_logprobs).all() for own in lessons):
            raise SgpoError(f"{client.where} gave a log-prob that is not a finite number.")
        return lessons, sum((work_after(0, len(tokens)) for tokens in texts), Work())

    @contextmanager
    def _connected(self) -> Iterator[tuple[ServerClient, ServedModel]]:
        """The model is checked each time, since a server may be started again with another."""
        with closing(ServerClient(self.url, _TIMEOUT_SECONDS, RETRIES, MAX_SAMPLES, FirstFailure())) as client:
            if not (served := ServedModel.at(client)).is_that_of(self.folder, self.hub_name):
                teacher = self.hub_name or self.folder
                raise InputError(f"{client.where} serves {served.root}, and the teacher is {teacher}. Serve that.")
            yield client, served


def _lesson(example: "Example", answer: dict[str, Any], width: int) -> Lesson:
    """Each position has the likeliest tokens, and the one that stands there."""
    scored = answer["choices"][0]["prompt_logprobs"]
    rows = [{int(token): own["logprob"] for token, own in scored[place + 1].items()} for place in example.predicting]
    choices = [sorted(row, key=row.__getitem__, reverse=True)[:width] for row in rows]
    logprobs = np.array(
        [
            [row[token] for token in (target, *own)]
            for row, target, own in zip(rows, example.targets, choices, strict=True)
        ],
        np.float32,
    )
    return Lesson(logprobs[:, 0], np.array(choices), logprobs[:, 1:])
