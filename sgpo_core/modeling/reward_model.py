"""A sequence classifier that scores whole answers."""

from collections.abc import Sequence
from inspect import signature

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSequenceClassification

from sgpo_core.modeling.model import ModelSpec, load_whole

Encoding = dict[str, list[int]]


class RewardModel:
    def __init__(self, spec: ModelSpec, batch_tokens: int) -> None:
        self.folder, self._batch_tokens = spec.folder, batch_tokens
        self._model = model = load_whole(AutoModelForSequenceClassification, "reward model", spec, dtype=spec.dtype)
        self._arguments = set(signature(model.forward).parameters)
        config = model.config.get_text_config()
        self._pad_id: int | None = config.pad_token_id
        # A pooler reads one token of a row.
        modules = (module for name, module in model.base_model.named_modules() if not name.startswith("pooler"))
        layers = [module for module in modules if not isinstance(module, nn.Embedding)]
        self._per_token = 2 * sum(w.numel() for layer in layers for w in layer.parameters(recurse=False) if w.ndim == 2)
        self._per_pair = 4 * config.num_hidden_layers * config.hidden_size

    @torch.inference_mode()
    def scores(self, inputs: Sequence[Encoding]) -> tuple[list[float], int]:
        """The logit, or with two labels the second's log-odds; and the FLOPs. Equal inputs are scored once."""
        distinct = {repr(encoding): encoding for encoding in inputs}
        waiting = sorted(distinct.values(), key=lambda encoding: -len(encoding["input_ids"]))
        scores: dict[str, float] = {}
        flops = 0
        while waiting:
            width = len(waiting[0]["input_ids"])
            # Without a padding id a classifier cannot find the ends of several rows.
            rows = 1 if self._pad_id is None else max(1, self._batch_tokens // width)
            batch, waiting = waiting[:rows], waiting[rows:]
            logits = self._model(**self._padded(batch)).logits.float()
            values = logits[:, 0] if logits.shape[1] == 1 else logits[:, 1] - logits[:, 0]
            scores.update(zip(map(repr, batch), values.tolist(), strict=True))
            flops += len(batch) * width * (self._per_token + width * self._per_pair)
        return [scores[repr(encoding)] for encoding in inputs], flops

    def _padded(self, batch: list[Encoding]) -> dict[str, torch.Tensor]:
        masked = [encoding | {"attention_mask": [1] * len(encoding["input_ids"])} for encoding in batch]
        fillers = {"input_ids": self._pad_id or 0, "attention_mask": 0, "token_type_ids": 0}
        return {
            name: pad_sequence([torch.tensor(row[name]) for row in masked], True, filler).to(self._model.device)
            for name, filler in fillers.items()
            if name in masked[0] and name in self._arguments
        }
