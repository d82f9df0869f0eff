"""Continuous batching for the torch sampler. Samples that have drawn the same tokens so far share one row."""

from collections import Counter, defaultdict, deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedModel

from sgpo_core.cost.work import Work
from sgpo_core.modeling.attention import Attention, TreeAttention
from sgpo_core.modeling.model import output_head, run_layers
from sgpo_core.modeling.tree import PrefixTree
from sgpo_core.rollout.draw import draw, uniforms
from sgpo_core.rollout.sampler import Decoding, Request, Rollout
from sgpo_core.rollout.shared_prompts import cache_for

_PREFILL_TOKENS = 8192


@dataclass
class _Sample:
    request: int
    index: int
    prompt: Sequence[int]
    numbers: NDArray[np.float32]
    """One for each token that it may draw."""
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    work: Work = field(default_factory=Work)


_Row = list[_Sample]


class DecodeBatch:
    def __init__(self, model: PreTrainedModel, decoding: Decoding, max_samples: int, spared_bytes: int) -> None:
        self._model, self._decoding, self._max_samples = model, decoding, max_samples
        self._waiting: deque[tuple[int, Request, range]] = deque()
        """Each request's number, and the indices of its samples that have not started."""
        self._unfinished: Counter[int] = Counter()
        self._cache = cache_for(model, spared_bytes)
        self._rows: list[_Row] = []

    @property
    def busy(self) -> bool:
        return bool(self._unfinished)

    def add(self, requests: Mapping[int, Request]) -> None:
        for number, request in requests.items():
            self._waiting.append((number, request, range(len(request.seeds))))
            self._unfinished[number] = len(request.seeds)
            self._cache.expect(len(request.prompt), request.limit(self._decoding))

    def abort(self, requests: Collection[int]) -> None:
        """Their rows leave after the next step."""
        self._waiting = deque(waiting for waiting in self._waiting if waiting[0] not in requests)
        for number in requests:
            del self._unfinished[number]

    @torch.inference_mode()
    def step(self, version: int) -> list[Rollout]:
        """One pass, which also reads the prompts that take free slots. Returns the samples that ended."""
        self._draw(output_head(self._model)(self._forward(self._admit())), version)
        return self._regroup()

    def _admit(self) -> list[_Row]:
        if not self._waiting:
            return []
        # Every sample reserves a slot, since all of a row's samples may part ways.
        cache, taken = self._cache, sum(map(len, self._rows))
        cache.grow(min(self._max_samples, self._unfinished.total()), taken)
        rows: list[_Row] = []
        free, tokens = cache.slots - taken, 0
        while self._waiting and tokens < _PREFILL_TOKENS:
            number, request, indices = self._waiting[0]
            max_tokens = request.limit(self._decoding)
            # A group starts together, so that its prompt is computed once.
            if free < min(len(indices), cache.slots) or not cache.holds(len(request.prompt), max_tokens):
                break
            self._waiting.popleft()
            if indices[free:]:
                self._waiting.appendleft((number, request, indices[free:]))
            seeds = {index: request.seeds[index] for index in indices[:free]}
            rows.append([_Sample(number, i, request.prompt, uniforms(seed, max_tokens)) for i, seed in seeds.items()])
            free, tokens = free - len(seeds), tokens + len(request.prompt)
        return rows

    def _forward(self, admitted: list[_Row]) -> Tensor:
        """The last hidden state of each row, with the admitted ones at the end."""
        tokens, positions = [row[0].tokens[-1] for row in self._rows], [self._length(row) - 1 for row in self._rows]
        for row, position in zip(self._rows, positions, strict=True):
            row[0].work += Work(1, position + 1, 1)
        going_on, last = len(self._rows), list(range(len(self._rows)))
        attentions = [self._cache.decoding(positions)] if going_on else []
        if admitted:
            tree = PrefixTree.of([row[0].prompt for row in admitted])
            over_tree = TreeAttention(tree, self._model.device)
            admitted[0][0].work += Work(len(tree.tokens), over_tree.pairs, len(admitted))
            attentions.append(self._cache.prefilling(tree, going_on, over_tree))
            tokens, positions = [*tokens, *tree.tokens.tolist()], [*positions, *tree.positions.tolist()]
            last += [going_on + int(path[-1]) for path in tree.paths]
            self._rows += admitted
        attention = _side_by_side(going_on, *attentions) if len(attentions) > 1 else attentions[0]
        hidden = run_layers(self._model, self._tensor(tokens), self._tensor(positions), attention)
        return hidden[self._tensor(last)] if admitted else hidden

    def _draw(self, logits: Tensor, version: int) -> None:
        numbers = np.zeros((len(self._rows), max(map(len, self._rows))), np.float32)
        for slot, row in enumerate(self._rows):
            numbers[slot, : len(row)] = [sample.numbers[len(sample.tokens)] for sample in row]
        tokens, logprobs = draw(logits, torch.from_numpy(numbers).to(logits.device), self._decoding)
        for row, row_tokens, row_logprobs in zip(self._rows, tokens.tolist(), logprobs.tolist(), strict=True):
            for sample, token, logprob in zip(row, row_tokens, row_logprobs, strict=False):
                sample.tokens.append(token)
                sample.logprobs.append(logprob)
                sample.versions.append(version)

    def _regroup(self) -> list[Rollout]:
        """Drops samples that ended, splits rows whose samples differ, and closes the gaps between slots."""
        ended = []
        branches: dict[tuple[int, int], _Row] = defaultdict(list)
        for slot, row in enumerate(self._rows):
            for s in row if row[0].request in self._unfinished else ():
                stopped = self._decoding.ends_at_last(s.tokens)
                if stopped or len(s.tokens) == len(s.numbers):
                    ended.append(Rollout(s.request, s.index, s.tokens, s.logprobs, stopped, s.versions, s.work))
                else:
                    branches[slot, s.tokens[-1]].append(s)
        if ended:
            self._unfinished -= Counter(rollout.request for rollout in ended)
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
        self._cache.keep(len(placed))
        return ended

    def _length(self, row: _Row) -> int:
        return len(row[0].prompt) + len(row[0].tokens)

    def _tensor(self, values: Sequence[int]) -> Tensor:
        return torch.as_tensor(values, device=self._model.device)


def _side_by_side(split: int, first: Attention, rest: Attention) -> Attention:
    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None) -> Tensor:
        parts = (first, slice(split)), (rest, slice(split, None))
        return torch.cat([attention(layer, q[own], k[own], v[own], scale, window) for attention, own in parts])

    return attend
