"""The built-in calculator. It walks an expression's tree, so nothing is run as code."""

import ast
import math
import operator
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

# Larger numbers could take minutes, and no thread can be stopped.
_MOST_BITS = 10_000
_MOST_DIGITS = 3_100
_MOST_CHARACTERS = 10_000
_SIGNS = str.maketrans({"^": "**", "×": "*", "÷": "/", "−": "-"})
_CONSTANTS = {"pi": math.pi, "e": math.e}
_FROM_MATH = ("sqrt", "exp", "log", "log2", "log10", "sin", "cos", "tan", "floor", "ceil")
_FUNCTIONS: dict[str, Any] = {
    "abs": abs,
    "min": min,
    "max": max,
    "round": lambda number, digits=0: round(number, int(min(max(digits, -_MOST_DIGITS), _MOST_DIGITS))),
    **{name: getattr(math, name) for name in _FROM_MATH},
}


def calculator(expression: str) -> str:
    """Works out an arithmetic expression.

    Args:
        expression: Such as (3 + 4) * 5
    """
    if len(expression) > _MOST_CHARACTERS:
        raise ValueError("the expression is too long")
    source = re.sub(r"(?<![\w.,])0+(?=\d)", "", expression.translate(_SIGNS).strip())
    value = _value(ast.parse(source, mode="eval").body, source)
    return (
        str(int(value))
        if value == int(value) and (isinstance(value, Fraction) or abs(value) < 1e15)
        else f"{float(value):.12g}"
    )


def _power(base: Any, exponent: Any) -> Any:
    if isinstance(base, Fraction) and abs(exponent) * (_bits(base) - 1) > _MOST_BITS:
        raise OverflowError("the result is too large")
    return base**exponent if exponent == int(exponent) else math.pow(base, exponent)


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}


def _value(node: ast.expr, source: str) -> Fraction | float:
    """Exact wherever it can be."""
    match node:
        case ast.Constant(int() | float() as number) if not isinstance(number, bool):
            value: Any = Fraction(repr(number))
        case ast.Name(name) if name in _CONSTANTS:
            value = _CONSTANTS[name]
        case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
            value = _OPERATORS[type(sign)](_value(operand, source))
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            value = _OPERATORS[type(sign)](_value(left, source), _value(right, source))
        case ast.Call(ast.Name(name), arguments, []) if name in _FUNCTIONS:
            value = _FUNCTIONS[name](*(_value(own, source) for own in arguments))
        case _:
            raise ValueError(f"{ast.get_source_segment(source, node)} is not arithmetic")
    if isinstance(value, float):
        return value
    if _bits(exact := Fraction(value)) > _MOST_BITS:
        raise OverflowError("the result is too large")
    return exact


def _bits(value: Fraction) -> int:
    return max(value.numerator.bit_length(), value.denominator.bit_length())
