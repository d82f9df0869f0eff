"""Compares two expressions with math-verify, after checks that close its loopholes. Imported only in workers."""

import logging
from collections.abc import Callable
from typing import Any

import sympy
from math_verify import verify
from sympy.core.evalf import PrecisionExhausted

from sgpo_core.rewards.math.compare import equal
from sgpo_core.rewards.math.latex import forbid_eval, parse, too_large
from sgpo_core.rewards.math.numbers import allowed_slack

# Two constants are equal when this many digits cancel in their difference.
CANCELLED_DIGITS = 1000
# The factorial of a fraction takes many seconds to that many digits.
FACTORIAL_DIGITS = 60


def load() -> Callable[[str, str], bool]:
    forbid_eval()
    # It warns that its own time limit is off. Ours is the pool's, which cannot be mistaken for a wrong answer.
    logging.getLogger("math_verify").setLevel(logging.ERROR)
    # The first parse and the first simplification load much, which must not count against an answer's time.
    same_expression(r"\frac{(x+1)^{2}}{\sqrt{4}}+\sin^{2}x", r"\frac{x^{2}+2x+3}{2}-\cos^{2}x")
    return lambda gold, answer: equal(gold, answer, same_expression)


def same_expression(gold_text: str, answer_text: str) -> bool:
    gold, answer = parse(gold_text), parse(answer_text)
    if gold is None or answer is None:
        return False
    if too_large(gold) or too_large(answer):
        return bool(gold == answer)
    gold, answer = _evaluate(gold), _evaluate(answer)
    if isinstance(gold, sympy.Eq) and isinstance(answer, sympy.Eq):
        return _same_equation(gold, answer)
    if _is_scalar(gold) and _is_scalar(answer):
        if gold.has(sympy.nan, sympy.zoo) or answer.has(sympy.nan, sympy.zoo):
            return False
        if gold == answer:
            return True
        # math-verify calls any difference under 1e-15 zero. A gap measured to full precision has no such floor,
        # and it settles most wrong answers without a costly simplification.
        gap = _gap(gold - answer)
        if gap is not None and gold.is_number and answer.is_number:
            return bool(gap == 0 or gap < sympy.Rational(allowed_slack(gold_text, answer_text)))
        if gap:
            return False
        if gold.is_Symbol or answer.is_Symbol:
            # math-verify would compare the two by name.
            return bool(sympy.simplify(gold - answer) == 0)
    return _verify(gold, answer)


def _verify(gold: Any, answer: Any) -> bool:
    return bool(verify(gold, answer, allow_set_relation_comp=True, timeout_seconds=None, raise_on_error=True))


def _is_scalar(expression: Any) -> bool:
    return isinstance(expression, sympy.Expr) and not expression.is_Matrix


def _evaluate(expression: Any) -> Any:
    if isinstance(expression, sympy.Eq):
        return sympy.Eq(_evaluate(expression.lhs), _evaluate(expression.rhs), evaluate=False)
    if not _is_scalar(expression):
        return expression
    # As at school, i is the imaginary unit, and the cube root of -8 is -2.
    expression = expression.xreplace({symbol: sympy.I for symbol in expression.free_symbols if symbol.name == "i"})
    return expression.replace(_is_odd_root_of_negative, lambda root: -((-root.base) ** root.exp)).doit()


def _is_odd_root_of_negative(term: Any) -> bool:
    return bool(term.is_Pow and term.exp.is_Rational and term.exp.p == 1 and term.exp.q % 2 and term.base.is_negative)


def _gap(difference: Any) -> Any | None:
    """The size of the difference at one fixed, unremarkable point; None where it has no numeric value."""
    symbols = sorted(difference.free_symbols, key=str)
    point = {symbol: sympy.Rational(37 + 24 * index, 53) for index, symbol in enumerate(symbols)}
    value = difference.subs(point)
    slow = symbols and difference.has(sympy.factorial, sympy.binomial, sympy.gamma)
    most = FACTORIAL_DIGITS if slow else CANCELLED_DIGITS
    try:
        size = abs(value.evalf(15, maxn=most, strict=True))
    except PrecisionExhausted:
        # It may be that only an inner term cancelled. A real gap stays as precision rises, and noise does not.
        rough, size = (abs(value.evalf(digits)) for digits in (most // 2, most))
        if size.is_Float and rough.is_Float and abs(rough - size) > size / 1000:
            return sympy.S.Zero if size < rough else None
    return size if size.is_Number and size is not sympy.nan else None


def _same_equation(gold: Any, answer: Any) -> bool:
    if not all(map(_is_scalar, gold.args + answer.args)):
        return _verify(gold, answer)
    left, right = gold.lhs - gold.rhs, answer.lhs - answer.rhs
    if not left.free_symbols or left.free_symbols != right.free_symbols:
        return False
    ratio = sympy.simplify(left / right)
    if ratio.is_number:
        return bool(ratio.is_finite and ratio != 0)
    # math-verify compares solutions, and so finds any two equations equal that it cannot solve.
    try:
        return bool(sympy.solve(left)) and _verify(gold, answer)
    except NotImplementedError:
        return False
