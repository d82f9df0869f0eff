"""What a completion only copies from the question is not an answer to it."""

import re

from sgpo_core.rewards.math.notation import squeeze, tidy, unquote
from sgpo_core.rewards.math.numbers import exact
from sgpo_core.rewards.math.structure import Group, Value, read

# A number is a copy where it stands in a run of this many words that the question has too.
COPIED_WORDS = 4

_WORD = re.compile(r"\d+(?:(?:[.,]|\{,\})\d+)*|(?P<sign>\\(?:times|cdot|div)|[-−+*/^×÷]|\bx\b)|[a-zA-Z]+|[^\W_]|=")
_SYMBOL = re.compile(r"\d*\.\d+|\d+|\\[a-zA-Z]+|[a-zA-Z]{3,}|[^\s(){}\\]")
_ARITHMETIC = re.compile(r"[-+/]|\\cdot|\\frac|(?<=[\d)]) ?x ?(?=[\d(])|(?<=\d),(?=\d{3}\b)")
_OPERATION_WORDS = re.compile(r"\b(?:and|by|to|from|of|plus|minus|times|over|divided|multiplied)\b|[加减乘除以与和]")
_POWERS = {" squared": "^2", " cubed": "^3", " to the power of ": "^", " factorial": "!", "square root of ": "√"}
_PICK_ONE = re.compile(r"\bwhich (?:of\b|(?:\w+ )?is\b[^?]{1,100}\bor\b)", re.IGNORECASE)
_OTHER_FORM = re.compile(r"decimal|percent|mixed number|improper", re.IGNORECASE)
_CONVERT = re.compile(r"\b(?:as|to|into|in) (?:an? )?(?:\w+ )?(?:fraction|decimal|percent|mixed|scientific)|化[成为]")
_PADDING = re.compile(r"(?:[-+]0|(?:\\cdot|/)1)(?![\d.^!a-zA-Z])|\^\{1\}|^(?:0\+|1\\cdot ?)")
_OPERATION = re.compile(r"\d\)? *(?:[-+/x]|\\cdot) *\(?\d")
_SUM = re.compile(r"(?:[-+/\d.(){}]|\\cdot|\\frac)+")


def before_copies(text: str, problem: str) -> str:
    """Cuts off the last numbers of a text for as long as they stand among the same words as in the question."""
    found = list(_WORD.finditer(text))
    words, asked = (
        ["+" if m["sign"] else _plain(m[0].lower()) for m in each] for each in (found, _WORD.finditer(problem))
    )
    question, end = f" {' '.join(asked)} ", len(text)
    for at in reversed([at for at, word in enumerate(words) if word[0].isdigit()]):
        # What follows an equals sign was worked out, unless the question has that sign too.
        starts = range(max(0, at + 1 - COPIED_WORDS), at + (words[at - 1 : at] != ["="]))
        runs = [words[start:stop] for start in starts for stop in range(at + 1, start + COPIED_WORDS + 1)]
        if not any(_is_telling(run, asked) and f" {' '.join(run)} " in question for run in runs):
            return text[:end]
        end = found[at].start()
    return ""


def _plain(word: str) -> str:
    """One spelling for 2,000 and 2000.0."""
    if not word[-1].isdigit() or word.isdigit():
        return word
    word = re.sub(r"(?:,|\{,\})(?=\d{3})", "", word)
    return re.sub(r"^\.", "0.", word).rstrip("0").rstrip(".") if "." in word else word


def _is_telling(run: list[str], asked: list[str]) -> bool:
    """Fewer words will do where two are numbers, or where they are the whole question."""
    return len(run) == COPIED_WORDS or (len(run) > 1 and (run == asked or sum(w[0].isdigit() for w in run) > 1))


def is_unworked(answer: str, gold: str, problem: str) -> bool:
    """Whether the answer is an expression of the question's, in any order, that the gold has worked out."""
    if (answer.isalnum() and not _CONVERT.search(problem)) or _PICK_ONE.search(problem):
        return False
    # "89 = 73 + 16" has done the work.
    if "=" in answer and exact(squeeze(tidy(answer.partition("=")[0]))) is not None:
        return False
    golds = [sorted(_symbols(part)) for part in _parts(gold)]
    parts = [part for part in _parts(answer) if sorted(_symbols(part)) not in golds]
    if not parts:
        return False
    problem = re.sub("|".join(_POWERS), lambda word: _POWERS[word[0]], problem)
    question = tidy(_OPERATION_WORDS.sub(" + ", problem))
    # Where a sum is asked and the gold is a number, any other sum is as unfinished.
    is_sum = any(_SUM.fullmatch(part) and exact(part) is None for part in map(squeeze, parts))
    if is_sum and _OPERATION.search(question) and exact(squeeze(tidy(gold))) is not None:
        return True
    asked = _symbols(question)
    return any(_is_asked(text, problem, asked) for part in parts for text in {part, _PADDING.sub("", squeeze(part))})


def _parts(text: str) -> list[str]:
    shape = read(tidy(text))
    return [item.text for item in (shape.items if isinstance(shape, Group) else [shape]) if isinstance(item, Value)]


def _symbols(text: str) -> list[str]:
    """Without the four operations, which a question may put in words or in another order."""
    text = _ARITHMETIC.sub(lambda sign: "" if sign[0] == "," else " ", unquote(text))
    return [_plain(symbol) for symbol in _SYMBOL.findall(text)]


def _is_asked(part: str, problem: str, asked: list[str]) -> bool:
    symbols, value = _symbols(part), exact(squeeze(part))
    if len(symbols) == 1 and value is not None:
        return symbols[0] in asked and bool(_CONVERT.search(problem))
    if len(symbols) < 2 or not re.search(r"[-+/^!=<>\\(]", part.lstrip("+- ")):
        return False
    # A fraction in its lowest terms is a result, unless the question asks for another form.
    if value and value.denominator > 1 and symbols[-1] == str(value.denominator) and not _OTHER_FORM.search(problem):
        return False
    return any(sorted(asked[at : at + len(symbols)]) == sorted(symbols) for at in range(len(asked)))
