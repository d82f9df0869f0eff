"""Columns that look like part of the problem, and that reading leaves out."""

import json
import re
from collections.abc import Iterator
from decimal import Decimal
from functools import lru_cache
from typing import Any

import polars as pl

from sgpo_core.problems.cells import as_lines, as_text, is_content, plain_name, structured
from sgpo_core.problems.columns import is_picture_column, is_problem_column
from sgpo_core.problems.formats.rows import Malformed, Values

_PART = re.compile(
    r"(?:table|code|snippet|program|function|passage|paragraph|article|document|context|background|scenario|story"
    r"|premise|hypothesis|fact|rule|clue|evidence|sentence|schema|description|constraint|hint|instruction|history"
    r"|dialog|dialogue|figure|diagram|caption|grid|puzzle|body|stem|input|tool|prefill|prefix|suffix|preamble"
    r"|^(?:func|fn|src|script|sql)|reference|subquestion|subproblem|followup(?:question)?)s?(?:\d|text|markdown|md|html|csv|str)?$|^(?:(?:pre|post)?text|system(?:prompt|message)?|nums|numbers)$"
)
_OPTIONS = re.compile(
    r"(?:option|choice|candidate|ending|alternative|targetscore)s?$|^(?:op|ans|answer|ending|sol)[a-e\d]$"
    r"|^mc\d|^multiplechoicetargets"
)
_ANSWERS = re.compile(
    r"solution|answer|response(?!screate)|explanation|rationale|reason|output|proof|test(?!code)|generat|completion"
    r"|truth|gold|target|label|reward|thought|thinking|analysis|steps|rubric|chosen|rejected|^cot"
    r"|reference(?!text|passage|doc|context|table)"
)
# The working, where the question has its own numbers.
_FORMULA = re.compile(r"equation|formula|expression")
# What describes a problem, or says it again.
_ABOUT = re.compile(
    r"source|topic|subject|categor|domain|skill|tag|type|title|name|author|licen[cs]e|note|comment|original|raw"
    r"|problem|question|prompt|query|messages|conversation|^task$|^ability$|metadata$|^verif"
    r"|(?:level|difficulty|grade|year|date|time|split|id|url|score|rate|count|tokens|index)$"
)
_PROSE = re.compile(r"\S\s*\n\s*\S|(?:\S+ +){4}\S|[\u4e00-\u9fff]{8}")
_CODE = re.compile(r"\b(?:def|lambda|return|import|fn|func|function|SELECT) \S|[a-z_]\w+\(.*\)|=>|==|;\s*\}")
_NUMBER = re.compile(r"\d|\b(?:two|three|four|five|six|seven|eight|nine|ten|twelve|twice|half)\b", re.IGNORECASE)
_MEDIA = re.compile(r"\.(?:png|jpe?g|gif|svg|webp|bmp|tiff?|wav|mp[34])$", re.IGNORECASE)
_NOTHING = {"", "none", "null", "nan", "n/a", "na", "no", "false", "0", "-", "[]", "[none]"}


def is_picture(value: Any) -> bool:
    """A file, a link or the bytes themselves. Not a description, a drawing's source or a container's `name:tag`."""
    if isinstance(value := structured(value), dict | list):
        return any(map(is_picture, value.values() if isinstance(value, dict) else value))
    text = as_text(value[:300] if isinstance(value, bytes) else value).casefold()
    if isinstance(value, bytes) or _MEDIA.search(text[-6:]):
        return bool(text)
    return text not in _NOTHING and not re.search(r"\s|^[\w./-]+:[\w.-]+$", text[:300])


def unused_parts(values: Values, used: set[str], prompt: str, prefix: str = "") -> Iterator[str]:
    """Those of a row's columns that seem to belong in its prompt, and are not there."""
    for name, value in values.items():
        kind = _kind(name)
        if value is None or kind == "answer" or plain_name(prefix + name) in used:
            continue
        value = inner if isinstance(inner := structured(value), dict) else value
        text = value if isinstance(value, str) else ""
        if isinstance(value, dict) and any(plain_name(f"{prefix}{name}.{key}") in used for key in value):
            yield from unused_parts({str(key): each for key, each in value.items()}, used, prompt, f"{prefix}{name}.")
        elif (kind == "picture" and is_picture(value)) or _MEDIA.search(text[-6:]):
            yield prefix + name
        elif kind == "options" or (kind != "about" and _belongs(name, value, prompt)):
            lines = as_lines(value).split("\n")
            if as_text(value).casefold() not in _NOTHING and not all(line.strip() in prompt for line in lines):
                yield prefix + name
        elif isinstance(value, dict) and not prefix:
            yield from unused_parts({str(key): each for key, each in value.items()}, used, prompt, f"{name}.")


def points_to(column: str, prompt: str) -> bool:
    """A question that ends with "the following readings" cannot be answered without the column `readings`."""
    word = re.escape(column.rpartition(".")[2].casefold().replace("_", " "))
    pointer = rf"\b(?:(?:this|these|following|given|above) {word}|{word} (?:above|below))\b[^\d:\n$]{{0,80}}\Z"
    return bool(re.search(pointer, prompt[-300:], re.IGNORECASE))


def require_whole_problems(rows: pl.DataFrame, unused: dict[str, bool], used: list[str], has_options: bool) -> None:
    """Refuses a source that shows that its problems cannot be answered from the columns `used`."""
    lack_options = not has_options and len(rows) and rows["answer"].str.contains(r"^[A-J\d]$").all()
    for name, is_pointed_to in unused.items():
        if is_pointed_to or (lack_options and _kind(name.rpartition(".")[2]) == "options"):
            raise Malformed(f"{warning(name, used)} To leave it out, set data.problem_column={json.dumps(used)}.")
    if len(rows) > 1 and rows.n_unique(["problem", "history"]) == 1:
        others = [json.loads(columns or "{}") for columns in rows["columns"].head(100)]
        for name, value in others[0].items():
            if is_problem_column(name) and is_content(value) and any(row.get(name) != value for row in others):
                raise Malformed(
                    f"every row has the same {used[-1]!r}, while {name!r} differs. "
                    "Name the problem's column, or several to join, with data.problem_column."
                )


def telling_apart(conflicts: pl.DataFrame) -> list[str]:
    """The columns of text that differ wherever one problem has several golds."""
    groups = [[json.loads(row) for row in rows] for rows in conflicts.group_by("problem_id").agg("columns")["columns"]]
    return [
        name
        for name, value in (min(groups, key=str)[0] if groups else {}).items()
        if is_content(value) and not isinstance(value, dict) and _kind(name) not in ("answer", "about")
        if all(len({str(row.get(name)) for row in rows}) > 1 for rows in groups)
    ]


def warning(column: str, problem_columns: list[str]) -> str:
    """What is left out, and the setting that would use it."""
    kind = _kind(column.rpartition(".")[2])
    advice = f"To use it, set data.problem_column={json.dumps([column, *problem_columns], ensure_ascii=False)}."
    if kind == "picture":
        advice = f"The model sees only text, never a picture. {advice}"
    elif kind == "options":
        advice = "To list them below the question, name the options' columns in data.choices_column."
    return f"The column {column!r} looks like part of the problem, and is not used. {advice}"


@lru_cache(maxsize=4096)
def _kind(name: str) -> str | None:
    """What a column holds, going by its name."""
    if is_picture_column(name):
        return "picture"
    kinds = {"options": _OPTIONS, "answer": _ANSWERS, "part": _PART, "formula": _FORMULA, "about": _ABOUT}
    return next((kind for kind, names in kinds.items() if names.search(plain_name(name))), None)


def _belongs(name: str, value: Any, prompt: str) -> bool:
    """Whether the prompt points to it or lacks its numbers, or it is named like a part or is prose or code."""
    kind, text = _kind(name), value[:300] if isinstance(value, str) else ""
    if (word := name.casefold().replace("_", " ")) in prompt.casefold():
        word = re.escape(word)
        if re.search(rf"\b(?:this|these|following|given|above|the) {word}\b|\b{word} (?:above|below)", prompt, re.I):
            return is_content(value) or len(text) > 5 or isinstance(value, int | float | Decimal)
    if not is_content(value):
        return False
    if not isinstance(value, dict) and re.search(r"\d", str(value)[:300]) and not _NUMBER.search(prompt):
        return True
    return kind != "formula" and bool(kind or _PROSE.search(text) or _CODE.search(text))
