"""What reading a source gives."""

import hashlib
import re
from dataclasses import dataclass, field
from typing import Any, Literal

import polars as pl

from sgpo_core.config.prompt import PromptSettings

_SPACES = re.compile(r"[^\S\n]{2,}|[^\S\n ]")
# Not the apostrophes of "Tom's" or f'(x).
_QUOTED = re.compile(
    r'"""(?s:.*?)"""|(?<!\\)"(?:\\.|[^"\\\n])*"|`[^`\n]*`'
    r"|'''(?s:.*?)'''|(?<![\w\\])[rbfu]{0,2}'(?:\\.|[^'\\\n])*'(?![\w(])"
)
_BLOCK = re.compile(r"^[ \t]*(?:def|class|for|while|if|try|with)\b.*:[ \t]*\n[ \t]", re.MULTILINE)
_INDENT = re.compile(r"^[ \t]+(?=\S)", re.MULTILINE)

# `row` is the line of JSON Lines, CSV or a sheet, else the position from 1. `file` is null unless there are several.
DROPPED = pl.Schema(
    {"row": pl.Int64, "reason": pl.String, "problem": pl.String, "answer": pl.String, "file": pl.String}
)
PROBLEMS = pl.Schema(
    {
        "problem_id": pl.String,
        "problem": pl.String,
        "answer": pl.String,
        "columns": pl.String,  # the row's other columns, as a JSON object
        "row": pl.Int64,
        "file": pl.String,
        "history": pl.String,  # the chat around the problem, as `Chat.dump` writes it, or null
    }
)


@dataclass(frozen=True)
class Needs:
    """What the prompt and the rewards ask of a source's rows."""

    prompt: PromptSettings = field(default_factory=PromptSettings)
    gold: bool = True
    whole_rows: bool = False
    """Adds the column `record`: JSON with the row's `columns` and its `gold` as the file holds them, and `is_chat`."""
    tests: Literal["any", "streams"] | None = None
    """Those that a row must have, in place of a gold. Only Python can be tested by assertions."""
    reference: bool = False
    """Whether it must also have a solution."""
    is_the_row: bool = False
    """Whether a problem is its whole row, since an environment makes something else of each. Texts may then repeat."""
    reads_gold: bool = False
    """Whether a function or a judge asks for the gold, though it may do without one."""


@dataclass(frozen=True)
class ProblemSet:
    """Every row read is one of: a problem, dropped, filtered out, or a duplicate of an earlier row."""

    problems: pl.DataFrame
    dropped: pl.DataFrame
    read: int
    filtered: int = 0
    columns: dict[str, list[str]] = field(default_factory=dict)
    """The columns that gave the `problem`, the `answer` and the `choices`."""
    notes: tuple[str, ...] = ()
    """What was assumed along the way, such as a split."""
    warnings: tuple[str, ...] = ()
    """What may be missing from the prompts."""
    names: tuple[str, ...] = ()
    """Of every column that any row has, if whole rows are kept."""

    @property
    def duplicates(self) -> int:
        return self.read - self.filtered - self.problems.height - self.dropped.height

    @property
    def reasons(self) -> dict[str, int]:
        """How many rows were dropped for each reason, commonest first."""
        return dict(self.dropped.group_by("reason").len().sort("len", "reason", descending=[True, False]).rows())

    def facts(self) -> dict[str, Any]:
        counts = {"read": self.read, "problems": len(self.problems), "duplicates": self.duplicates}
        texts = {"notes": list(self.notes), "warnings": list(self.warnings), "names": list(self.names)}
        return {**counts, "filtered": self.filtered, "dropped": self.reasons, "columns": self.columns, **texts}


class Unusable(Exception):
    """A well-formed row that cannot be trained on. The message is the reason it is dropped for."""


def problem_id(text: str) -> str:
    """Depends on the text alone, so a problem keeps its samples across files.

    Runs of spaces count as one. Line breaks count, since they give a table or a grid its shape.
    """
    return hashlib.sha256(_SPACES.sub(" ", text).encode()).hexdigest()[:16]


def spacing(text: str) -> str:
    """What `problem_id` ignores and code does not: spaces in quotes, and which lines are indented further."""
    quoted = [each if _SPACES.search(each) else "" for each in _QUOTED.findall(text)]
    widths = [len(each.expandtabs()) for each in _INDENT.findall(text)] if _BLOCK.search(text) else []
    levels = {width: level for level, width in enumerate(sorted(set(widths)))}
    found = (quoted if any(quoted) else [], [levels[width] for width in widths])
    return hashlib.sha256(repr(found).encode()).hexdigest() if any(found) else ""


def drop(
    problems: pl.DataFrame, dropped: pl.DataFrame, bad: pl.Series, reason: str
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Move the `bad` problems to the dropped rows."""
    moved = problems.filter(bad).with_columns(reason=pl.lit(reason)).select(DROPPED.names())
    return problems.filter(~bad), pl.concat([dropped, moved], how="diagonal_relaxed").sort("file", "row")
