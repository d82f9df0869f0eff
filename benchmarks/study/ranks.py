"""A task for a pretrained model, which it does not master within the budget."""

import random
from dataclasses import dataclass

from task import Task

_RANKS = ("smallest", "second smallest", "second largest", "largest")


@dataclass(frozen=True, kw_only=True)
class Ranks(Task):
    def problems(self):
        rng, seen = random.Random(1), set()
        while True:
            numbers, rank = rng.sample(range(10, 100), len(_RANKS)), rng.randrange(len(_RANKS))
            if frozenset(numbers) not in seen:
                seen.add(frozenset(numbers))
                yield "Which is the {}: {}, {}, {} or {}?".format(_RANKS[rank], *numbers), str(sorted(numbers)[rank])


RANKS = Ranks(
    splits={"train": 192, "validation": 0, "test": 128},
    budget=8e12,
    rates=(2e-5,),
    saving=2,
    seeds=range(3),
    overrides=("sampling.max_tokens=16",),
)
