"""Turns logits into tokens. Each sample brings its own random numbers, so its batch does not affect it."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from sgpo_core.errors import SgpoError
from sgpo_core.rollout.sampler import Decoding

# Most nuclei are among this many tokens, which spares sorting the vocabulary.
_LIKELY_TOKENS = 64
_BLOCK = 128


def uniforms(seed: int, count: int) -> NDArray[np.float32]:
    """One number in [0, 1) for each token of a sample."""
    return np.random.Generator(np.random.PCG64(seed)).random(count, dtype=np.float32)


def draw(logits: Tensor, numbers: Tensor, decoding: Decoding) -> tuple[Tensor, Tensor]:
    """From logits [rows, vocabulary] and uniform numbers [rows, draws]: tokens and log-probs, both [rows, draws].

    It inverts the cumulative distribution, first over blocks and then within one. `logits` is overwritten.
    """
    probs = logits.float()
    if not decoding.temperature:
        return _likeliest(probs, numbers.shape)
    if decoding.temperature != 1:
        probs /= decoding.temperature
    torch.softmax(probs, -1, out=probs)
    if decoding.top_p < 1:
        probs.masked_fill_(probs < _least_in_nucleus(probs, decoding.top_p), 0)
    spare = -probs.shape[1] % _BLOCK
    blocks = (pad(probs, (0, spare)) if spare else probs).unflatten(1, (-1, _BLOCK))
    masses = blocks.sum(-1)
    total = masses.sum(-1, keepdim=True)
    _require_finite(total)
    block, rest = _locate(masses[:, None].expand(-1, numbers.shape[1], -1), numbers * total)
    place, _ = _locate(blocks[torch.arange(len(blocks), device=blocks.device)[:, None], block], rest)
    tokens = block * _BLOCK + place
    return tokens, (probs.gather(1, tokens) / total).log()


def _likeliest(logits: Tensor, shape: torch.Size) -> tuple[Tensor, Tensor]:
    """As in vLLM, their log-probs are those at a temperature of 1."""
    logprobs, tokens = logits.log_softmax(-1).max(-1, keepdim=True)
    _require_finite(logprobs)
    return tokens.expand(shape), logprobs.expand(shape)


def _require_finite(values: Tensor) -> None:
    if not values.isfinite().all():
        raise SgpoError("The model's logits are not finite, so nothing can be sampled from it.")


def _locate(masses: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """The last place on the last axis that has mass and starts at or before the target, and how far in that is.

    Asking for mass means that no rounding error can draw a token that has no probability.
    """
    starts = pad(masses.cumsum(-1)[..., :-1], (1, 0))
    places = torch.arange(masses.shape[-1], device=masses.device)
    place = (places * ((starts <= target[..., None]) & (masses > 0))).amax(-1)
    return place, target - starts.gather(-1, place[..., None])[..., 0]


def _least_in_nucleus(probs: Tensor, top_p: float) -> Tensor:
    def least(descending: Tensor) -> tuple[Tensor, Tensor]:
        short = (descending.cumsum(-1) < top_p).sum(-1, keepdim=True)
        return descending.gather(1, short.clamp(max=descending.shape[1] - 1)), short[:, 0] == descending.shape[1]

    floor, wider = least(probs.topk(min(_LIKELY_TOKENS, probs.shape[1])).values)
    if wider.any():
        floor[wider] = least(probs[wider].sort(descending=True).values)[0]
    return floor
