"""Tries drafts on a sampler, where nobody has measured that they work and pay."""

from dataclasses import replace
from math import inf
from random import Random
from statistics import fmean, median
from time import perf_counter

from sgpo_core.rollout.drafts import spelled
from sgpo_core.rollout.sample_queue import LocalQueue, sample_all
from sgpo_core.rollout.sampler import Decoding, Request, Rollout, Sampler

_ANSWERS, _PROMPT_TOKENS, _ANSWER_TOKENS = 8, 8, 48
_CHECKED = Decoding(16, (), temperature=0.7)
_MOST_GAP = 0.15
_LEAST_GAIN = 1.4
"""In tokens a pass, which an answer's own text gives. A pass with drafts may take less than this many without."""


def trial_requests() -> list[Request]:
    """Their prompts repeat themselves, which gives any drafter something to go on."""
    rng = Random(0)
    return [Request(2 * rng.choices(range(10), k=_PROMPT_TOKENS), [seed]) for seed in range(_ANSWERS)]


def fault_of_drafts(sampler: Sampler) -> str | None:
    """Nothing here depends on timing but the last verdict, so the ranks of a replica stay in step."""
    requests = trial_requests()
    with sampler.without_drafts():
        plain, plain_seconds = _timed(sampler, requests)
    known = [replace(request, earlier=spelled(own.tokens)) for request, own in zip(requests, plain, strict=True)]
    drafted, seconds = _timed(sampler, known)
    if not any(own.drafted.accepted for own in drafted):
        return "no draft was accepted"
    if fault := fault_of_logprobs(sampler, known):
        return fault
    if seconds > _LEAST_GAIN * plain_seconds:
        return f"a pass took {seconds / plain_seconds:.1f} times as long with them"
    return None


def _timed(sampler: Sampler, requests: list[Request]) -> tuple[list[Rollout], float]:
    """With the median seconds of a pass, since the first ones read the prompts and compile kernels."""
    queue, seconds = LocalQueue(sampler), list[float]()
    # So cold that an answer comes again, which makes it a good draft of itself.
    groups = queue.submit(requests, Decoding(_ANSWER_TOKENS, (), temperature=0.1))
    while sampler.busy:
        started = perf_counter()
        queue.decode()
        seconds.append(perf_counter() - started)
    return [answer.result() for [answer] in groups], median(seconds)


def fault_of_logprobs(sampler: Sampler, requests: list[Request]) -> str | None:
    """Each token of some drafted answers is drawn again after the same text, which takes no draft."""
    queue, again, drawn = LocalQueue(sampler), list[Request](), list[tuple[int, float]]()
    for request, [answer] in zip(requests, sample_all(queue, requests, _CHECKED), strict=True):
        for place in range(1, len(answer.tokens)):
            again.append(Request([*request.prompt, *answer.tokens[:place]], range(4), max_tokens=1))
            drawn.append((answer.tokens[place], answer.logprobs[place]))
    pairs = zip(drawn, sample_all(queue, again, _CHECKED), strict=True)
    gaps = [
        abs(own.logprobs[0] - logprob) for (token, logprob), group in pairs for own in group if own.tokens == [token]
    ]
    gap = fmean(gaps or [inf])
    return None if gap <= _MOST_GAP else f"they changed the log-probs by {gap:.2g}"
