"""Tries drafts on a sampler, where nobody has measured that they work and pay."""

from dataclasses import replace
from math import inf
from random import Random
from statistics import median

from sgpo_core.rollout.drafts import spelled
from sgpo_core.rollout.sample_queue import LocalQueue, sample_all
from sgpo_core.rollout.sampler import Decoding, Request, Rollout, Sampler

_ANSWERS, _PROMPT_TOKENS = 8, 8
# So cold that an answer comes again, which makes it a good draft of itself.
_DECODING = Decoding(32, (), temperature=0.1)
_MOST_GAP = 0.2
_LEAST_GAIN = 1.4
"""In tokens a pass, which an answer's own text gives. A pass with drafts may take less than this many without."""


def fault_of_drafts(sampler: Sampler) -> str | None:
    """Nothing here depends on timing but the verdict, so the ranks of a replica stay in step."""
    rng = Random(0)
    requests = [Request(rng.choices(range(10), k=_PROMPT_TOKENS), [seed]) for seed in range(_ANSWERS)]
    with sampler.without_drafts():
        plain, plain_seconds = _timed(sampler, requests)
    known = [replace(request, earlier=spelled(own.tokens)) for request, own in zip(requests, plain, strict=True)]
    drafted, seconds = _timed(sampler, known)
    if not any(own.drafted.accepted for own in drafted):
        return "no draft was accepted"
    if (gap := median([gap for pair in zip(plain, drafted, strict=True) for gap in _gaps(*pair)] or [inf])) > _MOST_GAP:
        return f"they changed the log-probs by {gap:.2g}"
    if seconds > _LEAST_GAIN * plain_seconds:
        return f"a pass took {seconds / plain_seconds:.1f} times as long with them"
    return None


def _timed(sampler: Sampler, requests: list[Request]) -> tuple[list[Rollout], float]:
    """With the seconds of a pass, in the best of a few tries. The first compiles kernels."""
    best = inf
    for _ in range(3):
        groups = sample_all(queue := LocalQueue(sampler), requests, _DECODING)
        best = min(best, queue.usage.seconds / (queue.usage.passes or 1))
    return [rollout for [rollout] in groups], best


def _gaps(plain: Rollout, drafted: Rollout) -> list[float]:
    """Between their log-probs, for as long as their tokens agree."""
    places = (place for place in range(len(plain.tokens)) if plain.tokens[: place + 1] == drafted.tokens[: place + 1])
    return [abs(plain.logprobs[place] - drafted.logprobs[place]) for place in places]
