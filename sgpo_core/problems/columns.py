"""Which columns hold the problem, the gold and the options, going by their names."""

from collections.abc import Sequence
from dataclasses import dataclass
from string import ascii_lowercase

from sgpo_core.config.data import Source
from sgpo_core.problems.cells import plain_name

# Names in one tuple are rivals, which have to agree. A later tuple counts only where the earlier ones are absent.
_PROBLEM = (
    ("problem", "question", "prompt", "input"),
    ("problems", "questions", "prompts", "inputs", "query", "problemtext", "questiontext", "problemstatement"),
    ("instruction", "squestion", "messages", "conversations", "conversation", "问题", "题目"),
    ("q", "text", "task", "context"),
)
_ANSWER = (
    ("answer", "finalanswer", "target", "groundtruth", "answerkey", "rewardmodel", "rewardmodelgroundtruth"),
    ("answers", "targets", "gold", "goldanswer", "correctanswer", "expectedanswer", "referenceanswer", "gtanswer"),
    ("correct", "correctoption", "answerindex", "answeridx", "finalans", "ans", "gt", "lsolutions", "答案"),
    ("solution", "solutions"),
    ("label", "result", "expected", "output", "response", "completion", "reference"),
)
_BEFORE_THE_QUESTION = ("body", "context", "passage", "story", "premise")
_CHOICES = ("choices", "options", "answerchoices")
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
    choices: tuple[str, ...]
    """One column with a list of options, or a column an option."""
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

    if source.answer_column:
        answer = (source.answer_column,) if top_columns(source.answer_column, names) else ()
    else:
        found = first(_ANSWER) or named(*_CHATS) or (named("a") if named("q") else ())
        answer = tuple(f"{name}.ground_truth" if plain_name(name) == "rewardmodel" else name for name in found)

    choices = named(*_CHOICES)[:1]
    for prefix in ("", "option", "choice"):
        for labels in (ascii_lowercase[:10], "0123456789", "123456789"):
            if not choices and all(named(prefix + label) for label in labels[:3]) and (prefix or labels[0] == "a"):
                choices = named(*(prefix + label for label in labels))

    paths = (*problem, *context, *answer, *choices, *source.where)
    used = tuple(dict.fromkeys(name for path in paths for name in top_columns(path, names)))
    return Layout(problem, bool(source.problem_column), context, answer, choices, used)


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
