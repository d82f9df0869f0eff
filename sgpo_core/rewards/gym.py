"""Asks reasoning-gym's own scorers, within a grading process.

Only a full score counts. They give part of one to any text that contains the gold, and often to any text at all.
"""

import ast
import json
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import sympy
from reasoning_gym.factory import create_dataset
from sympy.parsing import sympy_parser

_ARITHMETIC = (
    *(ast.Expression, ast.Constant, ast.List, ast.Tuple, ast.Name, ast.Load, ast.Call),
    *(ast.BinOp, ast.UnaryOp, ast.operator, ast.unaryop),
)


def load() -> Callable[[str, str], bool]:
    """Several scorers pass the answer to `eval`, themselves or through sympy."""
    modules = [module for name, module in sys.modules.items() if name.startswith("reasoning_gym.")]
    for module in (*modules, sympy_parser):
        vars(module)["eval"] = _arithmetic_only
    return _is_right


def _is_right(answer: str, record: str) -> bool:
    if not (own := json.loads(record)["columns"].get("gym")):
        raise ValueError("it scores only the problems of a gym: source")
    return bool(_dataset(own["task"], json.dumps(own["options"])).score_answer(answer, own["entry"]) >= 1)


@cache
def _dataset(task: str, options: str) -> Any:
    return create_dataset(task, **json.loads(options) | {"size": 1})


def _arithmetic_only(source: str, *scopes: dict[str, Any]) -> Any:
    """Evaluates literals, operators and sympy's mathematical functions, and refuses all else."""
    tree = ast.parse(source.strip(), mode="eval")
    names = {name: value for scope in scopes for name, value in scope.items()}
    used = {}
    for node in ast.walk(tree):
        if not isinstance(node, _ARITHMETIC) or (
            isinstance(node, ast.Name) and not _is_mathematics(names.get(node.id))
        ):
            raise ValueError("the answer is not arithmetic")
        if isinstance(node, ast.Name):
            used[node.id] = names[node.id]
    return eval(compile(tree, "<answer>", "eval"), {"__builtins__": {}}, used)


def _is_mathematics(value: object) -> bool:
    if isinstance(value, type):
        return value is sympy.Symbol or issubclass(value, sympy.Number | sympy.Function)
    return value is sympy.sqrt or isinstance(value, sympy.Atom)
