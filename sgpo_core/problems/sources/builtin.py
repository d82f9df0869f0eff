"""Generated problems, for a first run and for tests."""

import operator
import random
from collections.abc import Callable

from sgpo_core.errors import InputError

PREFIX = "builtin:"
# Only 300 sums have two one-digit operands. In a larger draw they would be too rare to give a range of difficulty.
_TRAIN, _TEST = slice(0, 512), slice(512, 768)
_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul}

Uniform = Callable[[], float]


def _arithmetic(uniform: Uniform) -> tuple[object, str, int]:
    def operand() -> int:
        return int(10 * uniform()) if uniform() < 0.5 else 10 + int(90 * uniform())

    left, sign, right = operand(), "+-*"[int(3 * uniform())], operand()
    return (left, sign, right), f"What is {left} {sign} {right}?", _OPERATORS[sign](left, right)


def _extremes(uniform: Uniform) -> tuple[object, str, int]:
    first, second, third = numbers = sorted(range(10, 100), key=lambda _: uniform())[:3]
    word, answer = ("smallest", min(numbers)) if uniform() < 0.5 else ("largest", max(numbers))
    return frozenset(numbers), f"Which is the {word}: {first}, {second} or {third}?", answer


# Each gives what makes a problem distinct, its text and its answer.
_TASKS = {"arithmetic": _arithmetic, "extremes": _extremes}


def generate(path: str, seed: int) -> list[dict[str, str]]:
    """A task's two sets are cut from one shuffled draw, which makes them disjoint and alike."""
    task, part = parse(path)
    # Of a generator's methods, only random() is promised to repeat across Python versions.
    uniform = random.Random(seed).random
    rows: dict[object, dict[str, str]] = {}
    while len(rows) < _TEST.stop:
        identity, problem, answer = _TASKS[task](uniform)
        rows[identity] = {"problem": problem, "answer": str(answer)}
    # Small operands run out early in the draw, so without a shuffle the test set would have none.
    return sorted(rows.values(), key=lambda _: uniform())[part]


def parse(path: str) -> tuple[str, slice]:
    """The task that a built-in name stands for, and which of its problems."""
    task = path.removeprefix(PREFIX).removesuffix("-test")
    if task not in _TASKS:
        known = ", ".join(f"{PREFIX}{name}{part}" for name in _TASKS for part in ("", "-test"))
        raise InputError(f"There is no {path}. The built-in problems are {known}.")
    return task, _TEST if path.endswith("-test") else _TRAIN
