"""Continuous batching for the torch sampler. Samples that have drawn the same tokens so far share one row."""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedModel

from sgpo_core.cost.work import Work
from sgpo_core.modeling.attention import TreeAttention
from sgpo_core.modeling.model import output_head, run_layers
from sgpo_core.modeling.tree import PrefixTree
from sgpo_core.rollout.draw import draw, uniforms
from sgpo_core.rollout.kv_cache import KVCache
from sgpo_core.rollout.sampler import Decoding, Request, Rollout

_PREFILL_TOKENS = 8192


@dataclass
class _Sample:
    request: int
    index: int
    numbers: NDArray[np.float32]
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    work: Work = field(default_factory=Work)


_Row = list[_Sample]


class DecodeBatch:
    def __init__(
        self, model: PreTrainedModel, requests: Sequence[Request], decoding: Decoding, max_samples: int, version: int
    ) -> None:
        self._model, self._requests, self._decoding, self._version = model, requests, decoding, version
        self._waiting = deque((r, i) for r, request in enumerate(requests) for i in range(len(request.seeds)))
        length = max(len(request.prompt) for request in requests) + decoding.max_tokens
        self._cache = KVCache(model, min(max_samples, len(self._waiting)), length)
        self._rows: list[_Row] = []

    @property
    def busy(self) -> bool:
        return bool(self._rows or self._waiting)

    @torch.inference_mode()
    def step(self) -> list[Rollout]:
        """Draws one token for every sample in the batch, and returns those that ended."""
        hidden = [self._decode()] if self._rows else []
        while admitted := self._admit():
            hidden.append(self._prefill(admitted))
        self._draw(output_head(self._model)(torch.cat(hidden)))
        return self._regroup()

    def _decode(self) -> Tensor:
        positions = [self._length(row) - 1 for row in self._rows]
        for row, position in zip(self._rows, positions, strict=True):
            row[0].work += Work(1, position + 1, 1)
        tokens = self._tensor([row[0].tokens[-1] for row in self._rows])
        return run_layers(self._model.base_model, tokens, self._tensor(positions), self._cache.decoding(positions))

    def _admit(self) -> list[_Row]:
        # Every sample reserves a slot, since all of a row's samples may part ways.
        free = self._cache.slots - sum(map(len, self._rows))
        # A prefill reads all the weights, so it waits until it is worth that.
        if free < min(self._cache.slots // 4, len(self._waiting)):
            return []
        rows: dict[int, _Row] = {}
        tokens = 0
        while self._waiting and free and (tokens < _PREFILL_TOKENS or self._waiting[0][0] in rows):
            place, index = self._waiting.popleft()
            request = self._requests[place]
            tokens += 0 if place in rows else len(request.prompt)
            numbers = uniforms(request.seeds[index], self._decoding.max_tokens)
            rows.setdefault(place, []).append(_Sample(place, index, numbers))
            free -= 1
        return list(rows.values())

    def _prefill(self, rows: list[_Row]) -> Tensor:
        tree = PrefixTree.of([self._requests[row[0].request].prompt for row in rows])
        attention = TreeAttention(tree, self._model.device)
        rows[0][0].work += Work(len(tree.tokens), attention.pairs, len(rows))
        storing = self._cache.prefilling(tree, len(self._rows), attention)
        hidden = run_layers(self._model.base_model, self._tensor(tree.tokens), self._tensor(tree.positions), storing)
        self._rows += rows
        return hidden[self._tensor([int(path[-1]) for path in tree.paths])]

    def _draw(self, logits: Tensor) -> None:
        numbers = np.zeros((len(self._rows), max(map(len, self._rows))), np.float32)
        for slot, row in enumerate(self._rows):
            numbers[slot, : len(row)] = [sample.numbers[len(sample.tokens)] for sample in row]
        tokens, logprobs = draw(logits, torch.from_numpy(numbers).to(logits.device), self._decoding)
        for row, row_tokens, row_logprobs in zip(self._rows, tokens.tolist(), logprobs.tolist(), strict=True):
            for sample, token, logprob in zip(row, row_tokens, row_logprobs, strict=False):
                sample.tokens.append(token)
                sample.logprobs.append(logprob)

    def _regroup(self) -> list[Rollout]:
        """Drops samples that ended, splits rows whose samples differ, and closes the gaps between slots."""
        ended = []
        branches: dict[tuple[int, int], _Row] = defaultdict(list)
        for slot, row in enumerate(self._rows):
            for s in row:
                stopped = s.tokens[-1] in self._decoding.stop_ids
                if stopped or len(s.tokens) == self._decoding.max_tokens:
                    ended.append(Rollout(s.request, s.index, s.tokens, s.logprobs, stopped, self._version, s.work))
                else:
                    branches[slot, s.tokens[-1]].append(s)
        placed: dict[int, _Row] = {}
        moving = []
        for (slot, _), row in branches.items():
            if slot < len(branches) and slot not in placed:
                placed[slot] = row
            else:
                moving.append((slot, row))
        gaps = [slot for slot in range(len(branches)) if slot not in placed]
        for target, (source, row) in zip(gaps, moving, strict=True):
            self._cache.copy(source, target, self._length(row) - 1)
            placed[target] = row
        self._rows = [placed[slot] for slot in range(len(placed))]
        return ended

    def _length(self, row: _Row) -> int:
        return len(self._requests[row[0].request].prompt) + len(row[0].tokens)

    def _tensor(self, values: Sequence[int] | NDArray[np.int64]) -> Tensor:
        return torch.as_tensor(values, device=self._model.device)
