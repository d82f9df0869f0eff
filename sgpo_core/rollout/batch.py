"""Continuous batching for the torch sampler. Samples that have drawn the same tokens so far share one row.

A pass feeds each row its last token and a draft of the next ones. Every sample then draws with its own numbers, as it
would without drafts, and keeps its tokens for as long as they are the draft's.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, takewhile

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedModel

from sgpo_core.config.defaults import CPU_FULL_BATCH, GPU_FULL_BATCH
from sgpo_core.cost.work import Drafted, Work, work_after
from sgpo_core.modeling.attention import Attention, TreeAttention
from sgpo_core.modeling.model import output_head, run_layers
from sgpo_core.modeling.tree import PrefixTree
from sgpo_core.rollout.drafts import character, draft, newest, spelled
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
    spelled: str = spelled(())
    stopped: bool = False
    work: Work = field(default_factory=Work)
    drafted: Drafted = field(default_factory=Drafted)

    @property
    def room(self) -> int:
        return 0 if self.stopped else len(self.numbers) - len(self.tokens)

    def take(self, token: int, logprob: float, version: int, decoding: Decoding) -> None:
        self.tokens.append(token)
        self.logprobs.append(logprob)
        self.versions.append(version)
        self.spelled += character(token)
        self.stopped = decoding.ends_at_last(self.tokens)

    def rollout(self) -> Rollout:
        drawn = self.tokens, self.logprobs, self.stopped, self.versions
        return Rollout(self.request, self.index, *drawn, self.work, self.drafted)


_Row = list[_Sample]


class DecodeBatch:
    def __init__(
        self, model: PreTrainedModel, decoding: Decoding, max_samples: int, spared_bytes: int, draft_tokens: int
    ) -> None:
        self._model, self._decoding, self._max_samples = model, decoding, max_samples
        self._waiting: deque[tuple[int, Request, range]] = deque()
        """Each request's number, and the indices of its samples that have not started."""
        self._unfinished: Counter[int] = Counter()
        self._cache = cache_for(model, spared_bytes)
        self._rows: list[_Row] = []
        self._draft_tokens = draft_tokens
        self._full_batch = CPU_FULL_BATCH if model.device.type == "cpu" else GPU_FULL_BATCH
        self._earlier: dict[int, str] = {}
        """For each request, with its own samples that have ended."""

    @property
    def busy(self) -> bool:
        return bool(self._unfinished)

    def add(self, requests: Mapping[int, Request]) -> None:
        for number, request in requests.items():
            self._waiting.append((number, request, range(len(request.seeds))))
            self._unfinished[number] = len(request.seeds)
            self._earlier[number] = request.earlier
            self._cache.expect(len(request.prompt), request.limit(self._decoding))

    def abort(self, requests: Collection[int]) -> None:
        """Their rows leave after the next step."""
        self._waiting = deque(waiting for waiting in self._waiting if waiting[0] not in requests)
        for number in requests:
            del self._unfinished[number]
            self._earlier.pop(number, None)

    @torch.inference_mode()
    def step(self, version: int) -> list[Rollout]:
        """One pass, which also reads the prompts that take free slots. Returns the samples that ended."""
        drafts, admitted = self._drafts(), self._admit()
        logits = output_head(self._model)(self._forward(drafts, admitted))
        self._draw(logits, drafts + [[] for _ in admitted], version)
        return self._regroup()

    def _drafts(self) -> list[list[int]]:
        """The fuller the batch, the more a further token costs, and the likelier it must be to be worth a place."""
        least_chance = len(self._rows) / self._full_batch
        if not self._draft_tokens or least_chance >= 1:
            return [[] for _ in self._rows]
        samples, corpora = [row[0] for row in self._rows], dict[int, str]()
        for own in samples:
            known = corpora.get(own.request) or self._earlier.get(own.request, "") + spelled(own.prompt)
            corpora[own.request] = known + own.spelled
        drafts = (
            draft(own.spelled, corpora[own.request], min(self._draft_tokens, own.room - 1), least_chance)
            for own in samples
        )
        # Nothing is drawn after a stop token, so it needs no place.
        return [list(takewhile(lambda token: token not in self._decoding.stop_ids, own)) for own in drafts]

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

    def _forward(self, drafts: list[list[int]], admitted: list[_Row]) -> Tensor:
        """The hidden states of each row's last token and of its draft, and then of each admitted prompt's end."""
        slots, tokens, positions = list[int](), list[int](), list[int]()
        for slot, (row, own) in enumerate(zip(self._rows, drafts, strict=True)):
            start = self._length(row) - 1
            slots += [slot] * (1 + len(own))
            tokens += row[0].tokens[-1], *own
            positions += range(start, start + 1 + len(own))
            row[0].work += work_after(start, 1)
        going_on, last = len(tokens), list(range(len(tokens)))
        attentions = [self._cache.decoding(slots, positions)] if going_on else []
        if admitted:
            tree = PrefixTree.of([row[0].prompt for row in admitted])
            over_tree = TreeAttention(tree, self._model.device)
            admitted[0][0].work += Work(len(tree.tokens), over_tree.pairs, len(admitted))
            attentions.append(self._cache.prefilling(tree, len(self._rows), over_tree))
            tokens, positions = [*tokens, *tree.tokens.tolist()], [*positions, *tree.positions.tolist()]
            last += [going_on + int(path[-1]) for path in tree.paths]
            self._rows += admitted
        attention = _side_by_side(going_on, *attentions) if len(attentions) > 1 else attentions[0]
        hidden = run_layers(self._model, self._tensor(tokens), self._tensor(positions), attention)
        return hidden[self._tensor(last)] if admitted else hidden

    def _draw(self, logits: Tensor, drafts: list[list[int]], version: int) -> None:
        firsts = list(accumulate((1 + len(own) for own in drafts), initial=0))
        numbers = np.zeros((len(logits), max(map(len, self._rows))), np.float32)
        for row, first, end in zip(self._rows, firsts, firsts[1:], strict=False):
            drawn = len(row[0].tokens)
            for seat, sample in enumerate(row):
                numbers[first:end, seat] = sample.numbers[drawn : drawn + end - first]
        draws = draw(logits, torch.from_numpy(numbers).to(logits.device), self._decoding)
        tokens, logprobs = (own.tolist() for own in draws)
        for row, own, first in zip(self._rows, drafts, firsts, strict=False):
            drawn = len(row[0].tokens)
            for seat, sample in enumerate(row):
                for place, guess in enumerate([*own, None], first):
                    sample.take(tokens[place][seat], logprobs[place][seat], version, self._decoding)
                    if sample.stopped or sample.tokens[-1] != guess:
                        break
            if own:
                _charge_draft(row, drawn, len(own))

    def _regroup(self) -> list[Rollout]:
        """Drops samples that ended, splits rows whose samples differ, and closes the gaps between slots."""
        ended = []
        branches: dict[tuple[int, int, int], _Row] = defaultdict(list)
        for slot, row in enumerate(self._rows):
            for sample in row if row[0].request in self._unfinished else ():
                if sample.room:
                    branches[slot, len(sample.tokens), sample.tokens[-1]].append(sample)
                else:
                    ended.append(sample.rollout())
                    self._note_end(sample)
        placed: dict[int, _Row] = {}
        moving = []
        for (slot, *_), row in branches.items():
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

    def _note_end(self, sample: _Sample) -> None:
        self._unfinished[number := sample.request] -= 1
        if not self._unfinished[number]:
            del self._unfinished[number], self._earlier[number]
        elif self._draft_tokens:
            self._earlier[number] = newest(self._earlier[number] + sample.spelled)

    def _length(self, row: _Row) -> int:
        return len(row[0].prompt) + len(row[0].tokens)

    def _tensor(self, values: Sequence[int]) -> Tensor:
        return torch.as_tensor(values, device=self._model.device)


def _charge_draft(row: _Row, drawn_before: int, length: int) -> None:
    """A drafted token that any of the samples went on from would have been fed without drafts too."""
    for sample in row:
        sample.drafted += Drafted(accepted=len(sample.tokens) - drawn_before - 1)
    start, used = len(row[0].prompt) + drawn_before, max(len(sample.tokens) for sample in row) - drawn_before - 1
    row[0].work += work_after(start, used)
    row[0].drafted += Drafted(rejected=work_after(start + used, length - used))


def _side_by_side(split: int, first: Attention, rest: Attention) -> Attention:
    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None) -> Tensor:
        parts = (first, slice(split)), (rest, slice(split, None))
        return torch.cat([attention(layer, q[own], k[own], v[own], scale, window) for attention, own in parts])

    return attend
