"""Generated arithmetic, for the demo and for tests."""

import operator
import random

from sgpo_core.errors import InputError

PREFIX = "builtin:"
# Only 300 problems have two one-digit operands. In a larger draw they would be too rare to give a range of difficulty.
_PARTS = {"builtin:arithmetic": slice(0, 512), "builtin:arithmetic-test": slice(512, 768)}
_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul}


def part_of(path: str) -> slice:
    """Which of the generated problems a built-in name stands for."""
    if path not in _PARTS:
        raise InputError(f"There is no {path}. The built-in problems are {' and '.join(_PARTS)}.")
    return _PARTS[path]


def generate(path: str, seed: int) -> list[dict[str, str]]:
    """Both sets are cut from one shuffled draw, which makes them disjoint and alike."""
    part = part_of(path)
    # Of a generator's methods, only random() is promised to repeat across Python versions.
    uniform = random.Random(seed).random

    def operand() -> int:
        return int(10 * uniform()) if uniform() < 0.5 else 10 + int(90 * uniform())

    answers: dict[str, int] = {}
    while len(answers) < max(each.stop for each in _PARTS.values()):
        left, sign, right = operand(), "+-*"[int(3 * uniform())], operand()
        answers[f"What is {left} {sign} {right}?"] = _OPERATORS[sign](left, right)
    # Small operands run out early in the draw, so without a shuffle the test set would have none.
    shuffled = sorted(answers, key=lambda _: uniform())
    return [{"problem": problem, "answer": str(answers[problem])} for problem in shuffled[part]]
