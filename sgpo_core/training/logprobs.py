"""Log-probs and entropies from hidden states, without ever holding more than a chunk of logits."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from sgpo_core.config.defaults import CHUNK_LOGITS, CUDA_CHUNK_LOGITS
from sgpo_core.modeling.cpu import product
from sgpo_core.modeling.head import LogitRule


def chunk_rows(vocabulary: int, device: torch.device) -> int:
    return max(1, (CUDA_CHUNK_LOGITS if device.type == "cuda" else CHUNK_LOGITS) // vocabulary)


class LogProbHead(nn.Module):
    """Shares the output head's weight. It is one module call however many chunks there are, as ZeRO-3 needs."""

    def __init__(self, head: nn.Linear, temperature: float) -> None:
        super().__init__()
        self.weight, self.bias = head.weight, head.bias
        self.vocabulary, self._temperature = head.out_features, temperature

    def forward(self, hidden: Tensor, rows: Tensor, targets: Tensor, rule: LogitRule) -> tuple[Tensor, Tensor]:
        """For `hidden` [positions, width]: log p(targets[i] | hidden[rows[i]]), and the entropy there."""
        scaled, weight, cap = self._operands(hidden, rule)
        with torch.autocast(hidden.device.type, enabled=False):
            logprobs, entropy = _ChunkedLogProbs.apply(scaled, weight, rows, targets, cap)  # type: ignore[no-untyped-call]
        return logprobs, entropy.index_select(0, rows)

    def tables(self, hidden: Tensor, rows: Tensor, rule: LogitRule) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """For a frozen model: each chunk's log-probs, the places in `rows` that point into it, and where they point."""
        scaled, weight, cap = self._operands(hidden, rule)
        for chunk, picked in _chunks(len(hidden), len(weight), rows):
            yield _log_softmax(scaled[chunk], weight, cap)[0], picked, rows[picked] - chunk.start

    def _operands(self, hidden: Tensor, rule: LogitRule) -> tuple[Tensor, Tensor, float | None]:
        """With the bias and the temperature folded in."""
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else self.weight.dtype
        with torch.autocast(device, enabled=False):
            weight: Tensor = self.weight
            if self.bias is not None:
                hidden, weight = nn.functional.pad(hidden, (0, 1), value=1), torch.column_stack([weight, self.bias])
            scaled = (hidden / (self._temperature / rule.scale)).to(dtype)
        return scaled, weight, rule.cap and rule.cap / self._temperature


class _ChunkedLogProbs(torch.autograd.Function):
    """Keeps the last chunk for the backward pass, and computes the others again."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, rows: Tensor, targets: Tensor, cap: float | None
    ) -> tuple[Tensor, Tensor]:
        matrix, ctx.cap = weight.to(hidden.dtype), cap
        logprobs = hidden.new_empty(len(rows), dtype=torch.float32)
        entropy = hidden.new_empty(len(hidden), dtype=torch.float32)
        for chunk, picked in _chunks(len(hidden), len(matrix), rows):
            ctx.last = table, _ = _log_softmax(hidden[chunk], matrix, cap)
            logprobs[picked] = table[rows[picked] - chunk.start, targets[picked]]
            # On a CPU, slices that fit the cache spare a second table.
            slices = table.split(16 if table.is_cpu else len(table))
            entropy[chunk] = -torch.cat([part.exp().mul_(part).sum(-1) for part in slices])
        ctx.save_for_backward(hidden, weight, rows, targets, entropy)
        ctx.set_materialize_grads(False)
        return logprobs, entropy

    @staticmethod
    def backward(ctx: Any, d_logprobs: Tensor, d_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, rows, targets, entropy = ctx.saved_tensors
        matrix = weight.to(hidden.dtype)
        d_hidden, d_weight = torch.empty_like(hidden), None
        pull = torch.zeros_like(entropy).index_add_(0, rows, d_logprobs)[:, None]
        for chunk, picked in reversed(_chunks(len(hidden), len(matrix), rows)):
            table, slope = ctx.last or _log_softmax(hidden[chunk], matrix, ctx.cap)
            ctx.last = None
            factor = pull[chunk]
            if d_entropy is not None:
                factor = factor + d_entropy[chunk, None] * (table + entropy[chunk, None])
            d_logits = table.exp_().mul_(-factor)
            d_logits.index_put_((rows[picked] - chunk.start, targets[picked]), d_logprobs[picked], accumulate=True)
            d_logits = (d_logits if slope is None else d_logits.mul_(slope)).to(hidden.dtype)
            d_hidden[chunk] = product(d_logits, matrix.T)
            if ctx.needs_input_grad[1]:
                part = d_logits.T @ hidden[chunk]
                d_weight = part.float() if d_weight is None else d_weight.add_(part)
        return d_hidden, d_weight, None, None, None


def _chunks(positions: int, vocabulary: int, rows: Tensor) -> list[tuple[slice, Tensor]]:
    """Each chunk of positions, with the places in `rows` that point into it."""
    size = chunk_rows(vocabulary, rows.device)
    return [
        (slice(i * size, (i + 1) * size), (rows // size == i).nonzero()[:, 0]) for i in range(-(-positions // size))
    ]


def _log_softmax(hidden: Tensor, matrix: Tensor, cap: float | None) -> tuple[Tensor, Tensor | None]:
    """And the cap's derivative, if there is one."""
    logits, slope = product(hidden, matrix).float(), None
    if cap:
        slope = logits.div_(cap).tanh_().square().neg_().add_(1)
        logits.mul_(cap)
    return torch.log_softmax(logits, -1, out=logits), slope
