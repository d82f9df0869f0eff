"""Reads the rows of `sgpo grade`, each as the attempt that training would give the verifier."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

from sgpo_core.config.data import Reading, Source
from sgpo_core.config.prompt import PromptSettings
from sgpo_core.errors import InputError
from sgpo_core.problems import messages_for, prefill_for
from sgpo_core.problems.cells import as_inline, lookup
from sgpo_core.problems.cleaning.choices import Options
from sgpo_core.problems.cleaning.collector import Collector
from sgpo_core.problems.cleaning.programs import as_programming_tasks
from sgpo_core.problems.cleaning.questions import Question
from sgpo_core.problems.columns import Layout
from sgpo_core.problems.formats import reading
from sgpo_core.problems.formats.rows import TOO_DEEP, Malformed, Values
from sgpo_core.problems.formats.text import decoded, lines
from sgpo_core.problems.problem_set import Needs, Unusable
from sgpo_core.rewards.grade import Attempt, Origin

_OF_A_WHOLE_SOURCE = {"config", "split", "where", "include", "exclude", "gym"}
_FLAGS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


class GradedRow(NamedTuple):
    line: int
    attempt: Attempt
    label: bool | None


class _Line(NamedTuple):
    completion: str
    finished: bool
    label: bool | None
    tokens: Any
    prompt_ids: Any
    columns: Values


class _EveryRow(Collector):
    """It keeps repeats, and rows that state no problem."""

    _NEEDS_A_PROBLEM = False

    def _add(self, values: Values, number: int, file: str | None) -> None:
        layout = self._layout(tuple(values))
        self._candidates.append((number, file, *self._candidate(self._prepared(values, layout), layout)))

    def _gold(self, values: Values, layout: Layout, question: Question, options: Options | None) -> tuple[str, str]:
        """Only a problem can tell whether a gold such as "-" is one, so without a problem it is taken as written."""
        try:
            return super()._gold(values, layout, question, options)
        except Unusable:
            written = [(gold, path) for path in layout.answer if (gold := as_inline(lookup(values, path)))]
            if question.text or self.needs.tests or not written:
                raise
            return written[0]


def read_graded(path: Path, needs: Needs, options: Reading, source: str | None = None) -> list[GradedRow]:
    own = options.model_dump(include=set(Reading.model_fields) - _OF_A_WHOLE_SOURCE)
    collector = _EveryRow(Source(path=str(path), **own), needs)
    with reading(path):
        given = dict(_lines(path, options.encoding))
        collector.add(((number, line.columns) for number, line in given.items()), collector.request(), None)
    if not given:
        raise InputError(f'{path} has no rows. Each line should be like {{"answer": "4", "completion": "Answer: 4"}}.')
    usable, dropped = collector.candidates()
    for number, reason in dropped["row", "reason"].head(1).rows():
        raise InputError(f"{path}, line {number}: {reason}, so training would drop this row.")
    if needs.tests:
        usable, _ = as_programming_tasks(usable, is_column_named=True)
    rows, names = [], list(collector.names)
    for row in usable.to_dicts():
        line, problem = given[number := row["row"]], row["problem"]
        origin = replace(origin_of(row, source or path.stem, names, needs.prompt), prompt_ids=line.prompt_ids)
        attempt = Attempt(line.completion, row["answer"], line.finished, row["columns"], problem, origin, line.tokens)
        rows.append(GradedRow(number, attempt, line.label))
    return rows


def origin_of(row: dict[str, Any], source: str, names: Sequence[str], prompt: PromptSettings) -> Origin:
    """Of a problem that no model was asked."""
    messages, prefill = messages_for(row["problem"], row["history"], prompt), prefill_for(row["history"], prompt)
    return Origin("", source, f"line {row['row']}", prefill, row.get("record"), names, messages)


def _lines(path: Path, encoding: str | None) -> Iterator[tuple[int, _Line]]:
    with path.open("rb") as stream, decoded(stream, encoding) as text:
        for number, line in enumerate(lines(text), start=1):
            try:
                if line.strip():
                    yield number, _line(json.loads(line.removeprefix("\ufeff"), parse_float=Decimal))
            except ValueError as error:
                cause = f"not valid JSON ({error.msg})" if isinstance(error, json.JSONDecodeError) else str(error)
                raise Malformed(cause, number) from error
            except RecursionError as error:
                raise Malformed(TOO_DEEP, number) from error


def _line(row: Any) -> _Line:
    if not isinstance(row, dict):
        raise ValueError('expected an object with "answer" and "completion"')
    if not isinstance(completion := _take(row, "completion"), str):
        raise ValueError('"completion" is missing or is not a string')
    finished, label = _flag(row, "finished") is not False, _flag(row, "correct")
    return _Line(completion, finished, label, _take(row, "completion_ids"), _take(row, "prompt_ids"), row)


def _take(row: Values, name: str) -> Any:
    keys = [name] if name in row else [key for key in row if key.strip().lower() == name]
    return row.pop(keys[0]) if len(keys) == 1 else None


def _flag(row: Values, name: str) -> bool | None:
    value = _take(row, name)
    if value is not None and str(value).lower() not in _FLAGS:
        raise ValueError(f'"{name}" must be true or false')
    return _FLAGS.get(str(value).lower())
