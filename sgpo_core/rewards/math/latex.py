"""LaTeX to sympy, through math-verify's parser. Imported only in workers."""

import math
import re
import sys
from typing import Any

import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, _Latex2Sympy
from sympy.parsing import sympy_parser

# sympy would compute 7^7^7^7 digit by digit.
MAX_DIGITS = 100_000

_MIXED_NUMBER = re.compile(r"(?<![\d.])(\d+)(\\frac\{\d+\}\{\d+\})")
_FUNCTION = r"\\(?:(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|ln|log|exp)(?![a-zA-Z])"
_GROUP = r"\{(?:[^{}]|\{[^{}]*\})*\}"
_ARGUMENT_END = rf"\\cdot|/?{_FUNCTION}|(?<=[a-zA-Z]) ?e\^"
_BARE_ARGUMENT = re.compile(
    rf"({_FUNCTION}(?:[_^]{_GROUP})*+ ?+)((?:\|[^|]+\||{_GROUP}|[\w\\^.° ])+?)(?={_ARGUMENT_END})"
)
_LITERAL = re.compile(r"[\d.eE+/-]+|[a-zA-Z]\w*")


class _Parser(_Latex2Sympy):  # type: ignore[misc]
    def parse_number(self, text: str) -> Any:
        """Decimals are exact. As floats, math-verify rounds them to six places, and all tiny numbers are equal."""
        return sympy.Rational(text.replace(",", ""))

    def convert_postfix_list(self, factors: list[Any], i: int = 0) -> Any:
        """The parser takes any two adjacent numbers for a mixed number, so that 2(3) is 5."""
        if i < len(factors) - 1 and isinstance(first := self.convert_postfix(factors[i]), sympy.Integer):
            return sympy.Mul(first, self.convert_postfix_list(factors, i + 1), evaluate=False)
        return super().convert_postfix_list(factors, i)


def forbid_eval() -> None:
    """sympy runs `eval` on any string that reaches it. From now on, only a lone number or name gets that far."""
    parse_expr = sympy_parser.parse_expr

    def parse_literal(text: str, *args: Any, **kwargs: Any) -> Any:
        if not _LITERAL.fullmatch(text):
            raise ValueError(f"refusing to evaluate {text!r}")
        return parse_expr(text, *args, **kwargs)

    sympy_parser.parse_expr = parse_literal


def parse(text: str) -> Any | None:
    """The unevaluated expression, or None if the text is not mathematics."""
    # The parser would drop primes, and multiply digits that a space divides.
    if "'" in text or re.search(r"\d \d", text):
        return None
    # It lets an argument without brackets run on, so that sin x · cos x would be sin(x cos x).
    text = _BARE_ARGUMENT.sub(r"\1(\2)", text)
    text = _MIXED_NUMBER.sub(r"(\1+\2)", text).replace("°", "^\\circ ").replace("%", "\\%")
    # It also reads `dx` as one symbol, a differential.
    text = re.sub(r"(\\[a-zA-Z]+)|d(?=[a-zA-Z\\])", lambda match: match[1] or "{d}", text)
    parser = _Parser(is_real=True, convert_degrees=True, config=ConversionConfig(lowercase_symbols=False))
    try:
        return parser.parse(text)
    except MemoryError:
        raise
    except Exception:  # The parser reports bad syntax as a bare Exception.
        return None


def too_large(expression: Any) -> bool:
    """Whether evaluating it would build a number of more than MAX_DIGITS digits."""
    if not isinstance(expression, sympy.Basic):
        return False
    # Inner terms come first, so each estimate rests on terms already known to be small enough.
    return any(_digits(term) > MAX_DIGITS for term in sympy.postorder_traversal(expression))


def _digits(term: Any) -> float:
    if isinstance(term, sympy.Pow):
        # A base with unknowns is counted as 10, and one beyond a float's range as the largest float.
        base = _size(term.base) if term.base.is_number else 10
        return _size(term.exp) * abs(math.log10(min(base, sys.float_info.max))) if base else 0
    if isinstance(term, sympy.exp):
        return _size(term.args[0])
    if isinstance(term, sympy.factorial | sympy.gamma):
        return (size := _size(term.args[0])) * math.log10(size + 1)
    if isinstance(term, sympy.binomial):
        top, bottom = map(_size, term.args)
        return min(bottom, abs(top - bottom)) * math.log10(top + 1)
    return 0


def _size(term: Any) -> float:
    value = abs(term.evalf(15)) if isinstance(term, sympy.Expr) and term.is_number else None
    return float(value) if value is not None and value.is_Number and value.is_finite else 0
