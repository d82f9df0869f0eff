"""Two tasks with one right chain of steps for each problem. Only the last number of an answer is graded."""

import random
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import islice, pairwise
from math import log
from statistics import fmean

import torch
from task import SmallTask, descend

SEPARATORS = "|;:~"
_TEACHERS_STEPS = 1200


def running_totals(rng, operations):
    """`47+08-15+29=` and `55|40|69`. Every total has two digits, and large operands are rare."""
    totals = [rng.randrange(10, 100)]
    while len(totals) <= operations:
        total = totals[-1] + rng.choice((-1, 1)) * (1 + int(rng.expovariate(1 / 5)))
        totals += [total] if 10 <= total < 100 else []
    steps = "".join(f"{after - before:+03}" for before, after in pairwise(totals))
    return f"{totals[0]}{steps}=", "|".join(map(str, totals[1:]))


def repeated_subtraction(rng, operations, divisors=()):
    """`0058%17=` and `0041;0024|0007`. Unless some are given, large divisors are rare.

    Separators are drawn at random, as wording varies in prose, so that two right answers soon part ways.
    """
    divisor = rng.choice(divisors) if divisors else 11 + int(rng.expovariate(1 / 20)) % 89
    number = divisor * operations + rng.randrange(divisor)
    steps = "".join(f"{rng.choice(SEPARATORS)}{left:04}" for left in range(number - divisor, -1, -divisor))
    return f"{number:04}%{divisor}=", steps[1:]


def _cool_down(optimizer, steps, count):
    for left in range(count, 0, -1):
        optimizer.param_groups[0]["lr"] = 1e-3 * left / count
        next(steps)


@dataclass(frozen=True, kw_only=True)
class Arithmetic(SmallTask):
    chain: Callable
    """From a random generator and a number of operations: a problem and its worked answer."""
    pretraining_chain: Callable
    operations: Callable
    """Draws a problem's number of operations."""
    batch: Callable
    """The worked answers in a batch of pretraining, by their number of operations."""
    skill: float
    """Pretraining stops once the model writes this share of whole worked answers right."""
    cool_down: int = 0
    """The further steps over which the rate then falls to zero, as it does for a published model."""
    synonyms: str = ""
    """Characters that may stand for each other in an answer."""
    layers: int = 3
    verifier: str = "last_number"

    def problems(self):
        rng, seen = random.Random(1), set()
        while True:
            problem, worked = self.chain(rng, self.operations(rng))
            if problem not in seen:
                seen.add(problem)
                yield problem, str(int(re.findall(r"\d+", worked)[-1]))

    def pretrain(self, model, held_out):
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3, betas=(0.9, 0.98))
        chances = self._steps(model, optimizer, held_out)
        while fmean(islice(chances, 100)) < self.skill:
            pass
        _cool_down(optimizer, chances, self.cool_down)

    def strengthen(self, model, held_out):
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3, betas=(0.9, 0.98))
        _cool_down(optimizer, self._steps(model, optimizer, held_out, seed=2), _TEACHERS_STEPS)

    def _steps(self, model, optimizer, held_out, seed=0):
        """Trains on worked answers, and yields each batch's chance of sampling a whole right answer."""
        rng = random.Random(seed)
        while True:
            operations = self.operations(rng)
            drawn = (self.pretraining_chain(rng, operations) for _ in range(self.batch(operations)))
            pairs = [(problem, worked) for problem, worked in drawn if problem not in held_out]
            tokens, start = torch.stack([self.tokens(problem + worked) for problem, worked in pairs]), len(pairs[0][0])
            logits = model(tokens[:, :-1]).logits[:, start - 1 :]
            losses = torch.nn.functional.cross_entropy(logits.transpose(1, 2), tokens[:, start:], reduction="none")
            descend(losses.mean(), model, optimizer)
            wordings = sum(map(pairs[0][1].count, self.synonyms)) * log(len(self.synonyms) or 1)
            yield (wordings - losses.detach().sum(1)).exp().mean().item()


TOTALS = Arithmetic(
    characters="0123456789+-=|",
    chain=running_totals,
    pretraining_chain=running_totals,
    operations=lambda rng: rng.choice(range(2, 7)),
    batch=lambda operations: 32,
    splits={"train": 1024, "validation": 200, "test": 300},
    width=192,
    max_tokens=20,
    skill=0.2,
    budget=560e9,
    rates=(1e-4, 2e-4, 4e-4),
)
REMAINDERS = Arithmetic(
    characters="0123456789%=" + SEPARATORS,
    # Two thirds of the problems have a divisor that pretraining seldom saw, which leaves something to learn.
    chain=partial(repeated_subtraction, divisors=[*range(19, 23), *range(61, 69)]),
    pretraining_chain=repeated_subtraction,
    operations=lambda rng: min(72, 2 + int(rng.lognormvariate(2.3, 0.9))),
    batch=lambda operations: 200 // operations,
    splits={"train": 512, "validation": 200, "test": 300},
    width=96,
    max_tokens=370,
    skill=0.1,
    cool_down=100,
    synonyms=SEPARATORS,
    budget=800e9,
    rates=(5e-5,),
    # Answers that start together have one length, which halves the time of an evaluation.
    overrides=("resources.max_samples=1200",),
)
