"""Which columns hold the problem, the gold and the options, going by their names."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from string import ascii_lowercase

from sgpo_core.config.data import Source
from sgpo_core.problems.cells import plain_name

# Names in one tuple are rivals, which have to agree. A later tuple counts only where the earlier ones are absent.
_PROBLEM = (
    ("problem", "question", "prompt", "input"),
    ("problems", "questions", "prompts", "inputs", "query", "problemtext", "questiontext", "problemstatement"),
    ("instruction", "squestion", "messages", "conversations", "conversation", "问题", "题目"),
    ("q", "text", "task", "context", "responsescreateparams"),
    ("questioncontent", "problemdescription"),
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
    ("expectedoutput",),
)
# verl and NeMo Gym keep these one level down.
_WITHIN = {"rewardmodel": ".ground_truth", "responsescreateparams": ".input"}
PASSAGES = ("instruction", "body", "context", "passage", "story", "premise", "tabletitle")
_BEFORE_THE_QUESTION = (
    *PASSAGES[1:-1],
    *("passages", "paragraph", "paragraphs", "article", "pretext", "tabletitle", "table", "tables", "posttext"),
)
_OUTPUTS = ("output", "expectedoutput", "result", "expected")
SYSTEM = ("system", "systemprompt", "systemmessage")
_CHOICES = ("choices", "options", "answerchoices")
_OPTION = re.compile(r"(?:option|choice)[a-j\d]")
_DISTRACTOR = re.compile(r"(?:distractor|incorrectanswer|wronganswer)\d")
_PICTURE = re.compile(
    r"(?:has|decoded|question|problem)?(?:image|img|picture|photo|figure|fig|diagram|audio|video)s?"
    r"(?:\d+|(?:file)?(?:path|name)s?|urls?|files?|base64|bytes|data|links?)?"
)
_CHATS = ("messages", "conversations", "conversation")
_WORKED = {"solution", "solutions", "output", "response", "completion", *_CHATS}


@dataclass(frozen=True)
class Layout:
    """Dotted paths into a row."""

    problem: tuple[str, ...]
    """Rivals for the problem's text, or its parts if `joined`."""
    spare_problems: tuple[str, ...]
    """The ranks below `problem`, for a row whose `prompt` only sets up a program."""
    joined: bool
    context: tuple[str, ...]
    """What goes before the question."""
    code: str
    """The program whose output is asked for, with the problem column as its input."""
    history: str
    tools: tuple[str, ...]
    answer: tuple[str, ...]
    spare_answers: tuple[tuple[str, ...], ...]
    """The ranks below `answer`, for a file that leaves it empty."""
    answer_named: bool
    choices: tuple[str, ...]
    """One column with a list of options, or a column an option."""
    may_be_parameters: bool
    """Columns a, b and c are options only where the gold is their letters, or the words in one."""
    distractors: tuple[str, ...]
    """Wrong options, which make a list together with the gold."""
    used: tuple[str, ...]
    """The top-level columns that these paths and the filters go through."""
    pictures: tuple[str, ...]
    compared: tuple[str, ...]
    """The columns in which a row has to equal an earlier one, to be a repeat."""

    @property
    def score(self) -> int:
        """How much these names look like a header: 2 with both a problem and an answer."""
        return bool(self.problem) + bool(self.answer)


def layout_of(names: Sequence[str], source: Source) -> Layout:
    def named(*wanted: str) -> tuple[str, ...]:
        return tuple(name + _WITHIN.get(each, "") for each in wanted for name in names if plain_name(name) == each)

    def present(*paths: str) -> tuple[str, ...]:
        return paths if all(top_columns(path, names) for path in paths) else ()

    context: tuple[str, ...] = ()
    spare_problems: tuple[str, ...] = ()
    if source.problem_column:
        problem = present(*source.problem_column)
    else:
        problem = next(filter(None, (named(*rivals) for rivals in _PROBLEM)), ())
        spare_problems = tuple(name for rivals in _PROBLEM for name in named(*rivals) if name not in problem)
        context = named("instruction") if problem == named("input") else ()
        context = tuple(name for name in context or named(*_BEFORE_THE_QUESTION) if name not in problem)

    if source.answer_column:
        ranks = [present(source.answer_column)]
    else:
        ranks = [found for rivals in (*_ANSWER, _CHATS, ("a",) if named("q") else ()) if (found := named(*rivals))]
    answer, *spare = ranks or [()]
    # Beside a question, `code` is usually a solution.
    runs = problem and answer and not context and (problem, answer) == (named("input"), named(*_OUTPUTS))
    programs = named("code", "program", "function") if runs and not source.problem_column else ()
    code, history = ("".join(found[:1]) for found in (programs, named("history")))
    # A saved request keeps its tools beside its messages.
    beside = (f"{path.rpartition('.')[0]}.tools" for path in problem if "." in path)
    tools = (*named("tools", "functions")[:1], *beside)

    choices = present(*source.choices_column) if source.choices_column else named(*_CHOICES)[:1]
    lettered = named(*takewhile(named, ascii_lowercase))
    lettered = tuple(filter(str.isupper, lettered)) or lettered
    numbered = tuple(sorted((name for name in names if _OPTION.fullmatch(plain_name(name))), key=plain_name))
    choices = choices or (lettered if lettered[2:3] == ("C",) else numbered or (lettered if lettered[1:] else ()))
    distractors = tuple(name for name in names if _DISTRACTOR.fullmatch(plain_name(name)))

    paths = (*problem, *context, code, *answer, *choices, *distractors, *source.where)
    labels = (path for rank in spare for path in rank if not holds_working(path))
    used = tuple(dict.fromkeys(name for path in paths if path for name in top_columns(path, names)))
    pictures = tuple(filter(is_picture_column, names))
    telling = (name for path in (history, *tools, *spare_problems) if path for name in top_columns(path, names))
    return Layout(
        problem=problem,
        spare_problems=spare_problems,
        joined=bool(source.problem_column),
        context=context,
        code=code,
        history=history,
        tools=tools,
        answer=answer,
        spare_answers=tuple(spare),
        answer_named=bool(source.answer_column),
        choices=choices,
        may_be_parameters=not source.choices_column and choices == lettered != () and "C" not in choices,
        distractors=distractors,
        used=used,
        pictures=pictures,
        compared=(*used, *telling, *labels, *pictures) if used else tuple(names),
    )


def top_columns(path: str, names: Sequence[str]) -> list[str]:
    """The columns that a dotted path may start in."""
    if path in names:
        return [path]
    return [
        name for name in names if name and plain_name(name) in (plain_name(path), plain_name(path.partition(".")[0]))
    ]


def is_problem_column(name: str) -> bool:
    return any(plain_name(name) in rivals for rivals in _PROBLEM)


def holds_working(path: str) -> bool:
    """Whether such a column usually has a worked solution, not only its result."""
    return plain_name(path) in _WORKED


def is_picture_column(name: str) -> bool:
    return bool(_PICTURE.fullmatch(plain_name(name)))
