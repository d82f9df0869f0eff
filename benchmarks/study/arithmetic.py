"""The study's two tasks. Only the last number of an answer is graded."""

from functools import partial
from itertools import pairwise

from task import Task

SEPARATORS = "|;:~"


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


TASKS = {
    "totals": Task(
        characters="0123456789+-=|",
        chain=running_totals,
        pretraining_chain=running_totals,
        operations=lambda rng: rng.choice(range(2, 7)),
        batch=lambda operations: 32,
        splits={"train": 1024, "validation": 200, "test": 300},
        width=192,
        max_tokens=20,
        skill=0.2,
        evaluations=20,
    ),
    "remainders": Task(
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
        evaluations=None,
        # Answers that start together have one length, which halves the time of an evaluation.
        settings=("resources.max_samples=1200",),
        budget_share=0.5,
        cool_down=100,
        synonyms=SEPARATORS,
    ),
}
