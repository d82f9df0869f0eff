"""Two reward functions as one writes them for TRL."""

import ast
import operator
import re
from fractions import Fraction

OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


def follows_format(completions, **kwargs):
    # The prefill has opened the thinking already.
    return [float(bool(re.fullmatch(r"[^<]+</think>\s*<answer>[^<]+</answer>\s*", text))) for text in completions]


def reaches_target(completions, nums, target, **kwargs):
    return [float(is_solution(*each)) for each in zip(completions, nums, target, strict=True)]


def is_solution(text, numbers, target):
    answers = re.findall(r"<answer>([\d\s()+*/-]{1,80})</answer>", text)
    if not answers or sorted(map(int, re.findall(r"\d+", answers[-1]))) != sorted(numbers):
        return False
    try:
        return value_of(ast.parse(answers[-1].strip(), mode="eval").body) == target
    except (SyntaxError, KeyError, AttributeError, ZeroDivisionError):
        return False


def value_of(node):
    """A model's text never goes to `eval`."""
    if isinstance(node, ast.Constant):
        return Fraction(node.value)
    return OPERATORS[type(node.op)](value_of(node.left), value_of(node.right))
