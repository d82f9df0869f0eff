"""Sampling through transformers' own `generate`, for architectures that cannot be packed."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList, StoppingCriteria, StoppingCriteriaList

from sgpo_core.cost.work import Work, causal_pairs
from sgpo_core.rollout.draw import draw, uniforms
from sgpo_core.rollout.sampler import Decoding, Request, Rollout


class _SeededDraw(LogitsProcessor):
    """Draws as the packed path does, and leaves greedy search no other choice."""

    def __init__(self, request: Request, decoding: Decoding, device: torch.device) -> None:
        numbers = np.stack([uniforms(seed, request.limit(decoding)) for seed in request.seeds])
        self._numbers, self._decoding = torch.from_numpy(numbers).to(device), decoding
        self.logprobs: list[Tensor] = []

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        tokens, logprobs = draw(scores.clone(), self._numbers[:, len(self.logprobs), None], self._decoding)
        self.logprobs.append(logprobs)
        return torch.full_like(scores, -torch.inf).scatter_(1, tokens, 0.0)


class _Ends(StoppingCriteria):
    """Notes the length at which each answer ends."""

    def __init__(self, request: Request, decoding: Decoding) -> None:
        self._start, self._decoding = len(request.prompt), decoding
        self.lengths: dict[int, int] = {}

    def __call__(self, input_ids: Tensor, scores: Any, **_: Any) -> Any:
        for index, tokens in enumerate(input_ids[:, self._start :].tolist()):
            if index not in self.lengths and self._decoding.ends_at_last(tokens):
                self.lengths[index] = len(tokens)
        return input_ids.new_tensor([index in self.lengths for index in range(len(input_ids))]).bool()


def generate_group(model: Any, number: int, request: Request, decoding: Decoding, version: int) -> list[Rollout]:
    prompts = torch.tensor([list(request.prompt)] * len(request.seeds), device=model.device)
    seeded, ends = _SeededDraw(request, decoding, model.device), _Ends(request, decoding)
    # The model's own generation settings, such as a repetition penalty, would change the distribution.
    own, model.generation_config = model.generation_config, GenerationConfig()
    try:
        output = model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            logits_processor=LogitsProcessorList([seeded]),
            stopping_criteria=StoppingCriteriaList([ends]),
            max_new_tokens=request.limit(decoding),
            eos_token_id=list(decoding.stop_ids) or None,
            pad_token_id=next(iter(decoding.stop_ids), 0),
        )
    finally:
        model.generation_config = own
    fed = output.shape[1] - 1
    work = Work(fed, causal_pairs(fed), len(seeded.logprobs))
    rollouts = []
    rows = zip(output[:, prompts.shape[1] :].tolist(), torch.cat(seeded.logprobs, 1).tolist(), strict=True)
    for index, (tokens, logprobs) in enumerate(rows):
        stop = ends.lengths.get(index)
        versions = [version] * (stop or len(tokens))
        rollouts.append(Rollout(number, index, tokens[:stop], logprobs[:stop], stop is not None, versions, work))
    return rollouts
