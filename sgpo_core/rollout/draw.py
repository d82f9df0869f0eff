"""Turns logits into tokens. Each sample brings its own random numbers, so its batch does not affect it."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sgpo_core.errors import SgpoError
from sgpo_core.rollout.sampler import Decoding

# Most nuclei are among this many tokens, which spares sorting the vocabulary.
_LIKELY_TOKENS = 64


def uniforms(seed: int, count: int) -> NDArray[np.float32]:
    """One number in [0, 1) for each token of a sample."""
    return np.random.Generator(np.random.PCG64(seed)).random(count, dtype=np.float32)


def draw(logits: Tensor, numbers: Tensor, decoding: Decoding) -> tuple[Tensor, Tensor]:
    """From logits [rows, vocabulary] and uniform numbers [rows, draws]: tokens and log-probs, both [rows, draws]."""
    logits = logits.float()
    probs = (logits if decoding.temperature == 1 else logits / decoding.temperature).softmax(-1)
    if decoding.top_p < 1:
        probs *= probs >= _least_in_nucleus(probs, decoding.top_p)
    cumulative = probs.cumsum(-1)
    total = cumulative[:, -1:]
    if not total.isfinite().all():
        raise SgpoError("The model's logits are not finite, so nothing can be sampled from it.")
    # Rounding must not carry a draw past the last token that has any probability.
    tokens = torch.searchsorted(cumulative, (numbers * total).minimum(total * (1 - 2**-23)), right=True)
    chosen = probs.gather(1, tokens)
    # A parallel prefix sum can step up by a rounding error at a token of no probability.
    if not chosen.all():
        tokens = tokens.where(chosen > 0, probs.argmax(-1, keepdim=True))
        chosen = probs.gather(1, tokens)
    return tokens, (chosen / total).log()


def _least_in_nucleus(probs: Tensor, top_p: float) -> Tensor:
    def least(descending: Tensor) -> tuple[Tensor, Tensor]:
        short = (descending.cumsum(-1) < top_p).sum(-1, keepdim=True)
        return descending.gather(1, short.clamp(max=descending.shape[1] - 1)), short[:, 0] == descending.shape[1]

    floor, wider = least(probs.topk(min(_LIKELY_TOKENS, probs.shape[1])).values)
    if wider.any():
        floor[wider] = least(probs[wider].sort(descending=True).values)[0]
    return floor
