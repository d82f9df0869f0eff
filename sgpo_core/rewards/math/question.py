"""What a completion only copies from the question is not an answer to it."""

import re

from sgpo_core.rewards.math.notation import squeeze, tidy, unquote
from sgpo_core.rewards.math.numbers import exact
from sgpo_core.rewards.math.structure import Group, Value, read

# A number is a copy where it stands in a run of this many words that the question has too.
COPIED_WORDS = 4

_WORD = re.compile(r"\d+(?:[.,]\d+)*|(?P<sign>\\(?:times|cdot|div)|[-−+*/^×÷]|\bx\b)|[a-zA-Z]+|[^\W_]|=")
_SYMBOL = re.compile(r"\d+(?:\.\d+)?|\\[a-zA-Z]+|[a-zA-Z]{3,}|[^\s(){}\\]")
_ARITHMETIC = re.compile(r"[-+/]|\\cdot|\\frac|(?<=[\d)]) ?x ?(?=[\d(])|(?<=\d),(?=\d{3}\b)")
_OPERATION_WORDS = re.compile(r"\b(?:and|by|to|from|of|plus|minus|times|over|divided|multiplied)\b|[加减乘除以与和]")
_POWERS = {" squared": "^2", " cubed": "^3", " to the power of ": "^", " factorial": "!", "square root of ": "√"}
_PICK_ONE = re.compile(r"\bwhich (?:of\b|(?:\w+ )?is\b[^?]{1,100}\bor\b)", re.IGNORECASE)
_OTHER_FORM = re.compile(r"decimal|percent|mixed number|improper", re.IGNORECASE)


def before_copies(text: str, problem: str) -> str:
    """Cuts off the last numbers of a text for as long as they stand among the same words as in the question."""
    found = list(_WORD.finditer(text))
    words, asked = (["+" if m["sign"] else m[0].lower() for m in each] for each in (found, _WORD.finditer(problem)))
    question, end = f" {' '.join(asked)} ", len(text)
    for at in reversed([at for at, word in enumerate(words) if word[0].isdigit()]):
        # What follows an equals sign was worked out, unless the question has that sign too.
        starts = range(max(0, at + 1 - COPIED_WORDS), at + (words[at - 1 : at] != ["="]))
        runs = [words[start:stop] for start in starts for stop in range(at + 1, start + COPIED_WORDS + 1)]
        if not any(_is_telling(run, asked) and f" {' '.join(run)} " in question for run in runs):
            return text[:end]
        end = found[at].start()
    return ""


def _is_telling(run: list[str], asked: list[str]) -> bool:
    """Fewer words will do where two are numbers, or where they are the whole question."""
    return len(run) == COPIED_WORDS or (len(run) > 1 and (run == asked or sum(w[0].isdigit() for w in run) > 1))


def is_unworked(answer: str, gold: str, problem: str) -> bool:
    """Whether the answer is an expression of the question's, in any order, that the gold has worked out."""
    if answer.isalnum() or _PICK_ONE.search(problem):
        return False
    # "89 = 73 + 16" has done the work.
    if "=" in answer and exact(squeeze(tidy(answer.partition("=")[0]))) is not None:
        return False
    golds = [sorted(_symbols(part)) for part in _parts(gold)]
    return any(_is_asked(part, problem) for part in _parts(answer) if sorted(_symbols(part)) not in golds)


def _parts(text: str) -> list[str]:
    shape = read(tidy(text))
    return [item.text for item in (shape.items if isinstance(shape, Group) else [shape]) if isinstance(item, Value)]


def _symbols(text: str) -> list[str]:
    """Without the four operations, which a question may put in words or in another order."""
    return _SYMBOL.findall(_ARITHMETIC.sub(lambda sign: "" if sign[0] == "," else " ", unquote(text)))


def _is_asked(part: str, problem: str) -> bool:
    symbols, value = _symbols(part), exact(squeeze(part))
    if len(symbols) < 2 or not re.search(r"[-+/^!=<>\\(]", part.lstrip("+- ")):
        return False
    # A fraction in its lowest terms is a result, unless the question asks for another form.
    if value and value.denominator > 1 and symbols[-1] == str(value.denominator) and not _OTHER_FORM.search(problem):
        return False
    problem = re.sub("|".join(_POWERS), lambda word: _POWERS[word[0]], problem)
    asked = _symbols(tidy(_OPERATION_WORDS.sub(" + ", problem)))
    return any(sorted(asked[at : at + len(symbols)]) == sorted(symbols) for at in range(len(asked)))
