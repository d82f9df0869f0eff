"""Which columns hold the problem, the gold and the options, going by their names."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from string import ascii_uppercase

from sgpo_core.config.data import Source
from sgpo_core.problems.cleaning.cells import plain_name

# Names in one tuple are rivals, which have to agree. A later tuple counts only where the earlier ones are absent.
_PROBLEM = (
    ("problem", "question", "prompt", "input"),
    ("problems", "questions", "prompts", "inputs", "query", "problemtext", "questiontext", "problemstatement"),
    ("instruction", "squestion", "messages", "conversations", "conversation", "问题", "题目"),
    ("q", "text", "task", "context"),
)
_ANSWER = (
    (
        "answer",
        "finalanswer",
        "target",
        "groundtruth",
        "answerkey",
        "answernumber",
        "rewardmodel",
        "rewardmodelgroundtruth",
    ),
    ("answers", "targets", "gold", "goldanswer", "correctanswer", "expectedanswer", "referenceanswer", "gtanswer"),
    ("correct", "correctoption", "answerindex", "answeridx", "finalans", "ans", "gt", "lsolutions", "答案"),
    ("solution", "solutions"),
    ("label", "result", "expected", "output", "response", "completion", "reference"),
)
_BEFORE_THE_QUESTION = ("body", "context", "passage", "story", "premise")
_CHOICES = ("choices", "options", "answerchoices")
_OPTION = re.compile(r"(?:option|choice)[a-j\d]")
_DISTRACTOR = re.compile(r"(?:distractor|incorrectanswer|wronganswer)\d")
_CHATS = ("messages", "conversations", "conversation")
_WORKED = {"solution", "solutions", "output", "response", "completion", *_CHATS}


@dataclass(frozen=True)
class Layout:
    """Dotted paths into a row."""

    problem: tuple[str, ...]
    """Rivals for the problem's text, or its parts if `joined`."""
    joined: bool
    context: tuple[str, ...]
    """What goes before the question."""
    answer: tuple[str, ...]
    answer_named: bool
    choices: tuple[str, ...]
    """One column with a list of options, or a column an option."""
    distractors: tuple[str, ...]
    """Wrong options, which make a list together with the gold."""
    used: tuple[str, ...]
    """The top-level columns that these paths and the filters go through."""


def layout_of(names: Sequence[str], source: Source) -> Layout:
    def named(*wanted: str) -> tuple[str, ...]:
        return tuple(name for each in wanted for name in names if plain_name(name) == each)

    def first(ranks: tuple[tuple[str, ...], ...]) -> tuple[str, ...]:
        return next(filter(None, (named(*rivals) for rivals in ranks)), ())

    context: tuple[str, ...] = ()
    if source.problem_column:
        problem = source.problem_column if all(top_columns(path, names) for path in source.problem_column) else ()
    else:
        problem = first(_PROBLEM)
        if problem == named("input"):
            context = named("instruction")
        context = tuple(name for name in context or named(*_BEFORE_THE_QUESTION) if name not in problem)

    answer: tuple[str, ...]
    if source.answer_column:
        answer = (source.answer_column,) if top_columns(source.answer_column, names) else ()
    else:
        found = first(_ANSWER) or named(*_CHATS) or (named("a") if named("q") else ())
        answer = tuple(f"{name}.ground_truth" if plain_name(name) == "rewardmodel" else name for name in found)

    choices = named(*_CHOICES)[:1]
    # Only in capitals: columns a, b and c are more likely a problem's parameters.
    if not choices and {"A", "B", "C"} <= set(names):
        choices = tuple(takewhile(names.__contains__, ascii_uppercase))
    choices = choices or tuple(sorted((name for name in names if _OPTION.fullmatch(plain_name(name))), key=plain_name))
    distractors = tuple(name for name in names if _DISTRACTOR.fullmatch(plain_name(name)))

    paths = (*problem, *context, *answer, *choices, *distractors, *source.where)
    used = tuple(dict.fromkeys(name for path in paths for name in top_columns(path, names)))
    return Layout(
        problem, bool(source.problem_column), context, answer, bool(source.answer_column), choices, distractors, used
    )


def top_columns(path: str, names: Sequence[str]) -> list[str]:
    """The columns that a dotted path may start in."""
    if path in names:
        return [path]
    return [
        name for name in names if name and plain_name(name) in (plain_name(path), plain_name(path.partition(".")[0]))
    ]


def holds_working(path: str) -> bool:
    """Whether such a column usually has a worked solution, not only its result."""
    return plain_name(path) in _WORKED
