"""What stored samples cost. But for rejected drafts, that follows from the samples alone, however they were drawn."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise, takewhile
from operator import eq

import polars as pl

from sgpo_core.cost.ledger import PAPER_SAMPLING, Cost
from sgpo_core.cost.work import Work, causal_pairs, decoding_work
from sgpo_core.stages.shards import Shards
from sgpo_core.stages.subset import Subset


def sampling_cost(shards: Shards, problems: Subset) -> tuple[Cost, float]:
    """With the seconds that they took. Prompts that begin alike pay for that beginning once."""
    prompts = problems.frame.filter(pl.col("prompt_key").is_in(shards.wanted))["prompt_ids"]
    work, rollouts, tokens, seconds, device_seconds = _reading(prompts.to_list()), 0, 0, 0.0, 0.0
    rejected = 0
    of_episodes = ("token_ids", "starts") if problems.episodes else ()
    for shard, part in shards.read("prompt_tokens", "tokens", *of_episodes):
        work = sum((_answering(*row) for row in part.rows()), work)
        share = shard.manifest.seconds * len(part) / shard.facts["samples"]
        rejected += shard.facts.get("rejected_flops", 0) * len(part) // shard.facts["samples"]
        rollouts, tokens = rollouts + len(part), tokens + sum(part["tokens"])
        seconds, device_seconds = seconds + share, device_seconds + share * shard.facts["devices"]
    shape = problems.model.shape
    paper = PAPER_SAMPLING * shape.parameters * tokens
    return Cost(paper, shape.flops(work) + rejected, rollouts, tokens, device_seconds, rejected), seconds


def _answering(prompt: int, written: int, sequence: Sequence[int] = (), starts: Sequence[int] = ()) -> Work:
    """An episode's sequence also holds the replies that it read, and each of its further contexts starts afresh."""
    first, *others = (end - start for start, end in pairwise([0, *starts, len(sequence) or written]))
    contexts = [decoding_work(prompt, prompt, first)] if first else []
    return replace(sum((decoding_work(0, 0, length) for length in others), sum(contexts, Work())), logits=written)


def _reading(prompts: Iterable[list[int]]) -> Work:
    work = Work()
    for earlier, prompt in pairwise([[], *sorted(prompts)]):
        shared = sum(takewhile(bool, map(eq, earlier, prompt)))
        work += Work(len(prompt) - shared, causal_pairs(len(prompt)) - causal_pairs(shared))
    return work
