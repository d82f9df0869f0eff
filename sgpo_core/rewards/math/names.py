"""The left side of `x = 9` or `|PQ| = 6`, which names a value, as opposed to one side of an equation."""

import re

from sgpo_core.rewards.math.notation import squeeze

_LETTER = r"(?:[a-zA-Z]|\\(?!pi|infty)[a-zA-Z]+)(?:_\{(?:[^{}]|\{[^{}]*\})*\})?'*"
_CALL = r"\((?:[^()]|\([^()]*\))*\)|\[[^][]*\]"
_FIGURE = r"(?:m?\\[a-z]+ ?)?[{[]?(?:[A-Z](?:_\{\d\}|')?){1,4}[]}]?"
# One quantity: a letter, a function's value, a word, a segment or an angle, or a vector.
_QUANTITY = (
    rf"(?:{_LETTER}(?:\^\{{(?:-1|\(?\d\)|\\prime)\}})?(?:{_CALL})?|[a-zA-Z][a-z]{{2,}}(?:{_CALL})?|{_FIGURE}"
    rf"|\\(?:sin|cos|tan|cot|sec|csc|vec|hat|bar|over\w+|det|Delta|angle|mathbb) ?"
    rf"\{{?(?:\\angle ?[A-Z]*|\d)?{_LETTER}\}}?(?:{_CALL})?)"
)
# |x| = 6 is an equation yet to be solved, but |z|, |PQ| and the length of any vector are names.
_SIZE = rf"\|(?![a-txy]\|){_QUANTITY}\||\|[^|]*\\(?:vec|overr|cap)[^|]*\||\\\|[^|]+\|"
_TERM = rf"(?:{_QUANTITY}|{_SIZE}|(?:d|\\partial ?)(?:\^\{{\d\}})?{_LETTER}(?:\^\{{\d\}})?)"
_MEASURE = r"(?:\|?[A-Z]{2}\|?(?:\^\{2\})?|\\angle ?[A-Z\d]{1,3})"
_NAME = re.compile(
    rf"(?!([a-z])\(\d*\1(?![a-z(]))(?:{_QUANTITY}|{_SIZE})|\({_LETTER}(?:,{_LETTER})+\)"
    rf"|{_TERM}(?:(?:[/:]|\\cdot ?){_TERM}){{1,3}}|\\frac\{{{_TERM}\}}\{{{_TERM}\}}(?:{_CALL}|\|_.+)?"
    rf"|{_MEASURE}(?:[-+]{_MEASURE})*|(?:\(\w\\circ ?\w\)|tr)(?:{_CALL})"
    r"|\\(?:(?:lim|int|sum|prod|max|min)(?![a-z])|frac\{d\}).*"
)
_WORDS = re.compile(r"“[^”]+”(?: ?\d{1,2})?|[a-zA-Z]{3,}(?: [a-zA-Z]+)+|[^\W\d_a-zA-Z]{2,}")
_DOUBT = re.compile(r"\b(?:not|wrong|incorrect|at least|at most|than)\b|[不至]", re.IGNORECASE)
_LABEL = re.compile(
    r"((?:[a-z] ?-)?(?:“[^”]+”|[A-Z][a-z]*(?: [a-z]+)*|[a-z]{3,}(?: [a-z]+)*)(?: \d{1,2})?|[^\W\d_a-zA-Z]{2,}?)"
    r"(?:: | :(?= [-\d\\(])|(?<=[^\dA-Z]):(?=[-\d\\(])|(?:(?<= is”|are”|mum”)|(?<=[为是]”)| is|[为是])(?! ?[:=]))"
)
_ARGUMENT = r"(?:[a-df-z]|\\(?:theta|alpha|beta|phi|lambda|omega))"
_ARGUMENTS = re.compile(rf"(.+?)(?:\(({_ARGUMENT}(?:,{_ARGUMENT})*)\)|_\{{([kmn])\}})")


def is_name(text: str) -> bool:
    return bool(_NAME.fullmatch(squeeze(text)) or _WORDS.fullmatch(text)) and not _DOUBT.search(text)


def split_label(text: str) -> tuple[str, str]:
    """`Area: 12` says what `Area = 12` does."""
    label = _LABEL.match(text)
    value = text[label.end() :].strip() if label else ""
    return (squeeze(label[1]), value) if label and value and not _DOUBT.search(label[1]) else ("", text)


def same_name(first: str, second: str) -> bool:
    """A missing name fits any. `Area` may be shortened to `A` and `Minimum` to `min`, but not `Anna` to `Ann`."""
    shorter, longer = sorted(map(_plain, (first, second)), key=len)
    if re.fullmatch(r"[a-zA-Z][a-z]{2,}", longer):
        shorter, longer = (
            re.sub(r"(?:(?<=min|max)imum)?(?:\Bvalue)?$", "", name.lower()) for name in (shorter, longer)
        )
        return shorter in ("", longer, longer[0])
    return shorter in ("", longer) or (shorter, longer) == ("y", "f(x)")


def _plain(name: str) -> str:
    name = re.sub(r"\\frac\{(.+)\}\{(.+)\}", r"\1/\2", name).replace(":", "/")
    return re.sub(r"(?:\||\\overline\{)([A-Z]{2})[|}]", r"\1", name)


def arguments(name: str) -> list[str]:
    """The variables that `f(x, y)` or `a_n` binds."""
    match = _ARGUMENTS.fullmatch(name)
    return (match[2] or match[3]).split(",") if match else []


def variables(text: str) -> set[str]:
    return set(re.findall(r"\\[a-zA-Z]+|[a-zA-Z]", re.sub("“[^”]{2,}”", "", text)))


def renamed(text: str, names: dict[str, str]) -> str:
    return re.sub(r"\\[a-zA-Z]+|[a-zA-Z]", lambda m: f" {names[m[0]]} " if m[0] in names else m[0], text).strip()
