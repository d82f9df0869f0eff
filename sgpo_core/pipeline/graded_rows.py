"""Reads the rows of `sgpo grade`, each as the attempt that training would give the verifier."""

import json
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from sgpo_core.config.data import Reading, Source
from sgpo_core.config.prompt import PromptSettings
from sgpo_core.errors import InputError
from sgpo_core.problems import load_problems, messages_for
from sgpo_core.problems.cells import as_inline, lookup
from sgpo_core.problems.cleaning.suites import require_suite
from sgpo_core.problems.columns import layout_of
from sgpo_core.problems.formats.rows import Malformed
from sgpo_core.problems.formats.text import decoded, lines
from sgpo_core.problems.problem_set import Needs, Unusable
from sgpo_core.problems.prompts.render import prefill_for
from sgpo_core.rewards.grade import Attempt, Origin

_OF_A_WHOLE_SOURCE = {"config", "split", "encoding", "where", "include", "exclude", "gym"}
_FLAGS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


class GradedRow(NamedTuple):
    line: int
    attempt: Attempt
    label: bool | None


class _Number(float):
    """A JSON decimal that remembers its digits, so that a gold is not rounded on its way in."""

    def __init__(self, text: str) -> None:
        self.text = text


def read_graded(path: Path, needs: Needs, prompt: PromptSettings, encoding: str | None) -> list[GradedRow]:
    rows = []
    try:
        with path.open("rb") as stream, decoded(stream, encoding) as text:
            for number, line in enumerate(lines(text), start=1):
                try:
                    if line.strip():
                        origin = Origin(source=path.stem, place=f"line {number}", prefill=prompt.prefill or "")
                        rows.append(GradedRow(number, *_row(line, origin, needs)))
                except (ValueError, RecursionError, Unusable) as error:
                    cause = f"not valid JSON ({error.msg})" if isinstance(error, json.JSONDecodeError) else error
                    raise InputError(f"{path}, line {number}: {cause}") from error
    except Malformed as error:
        raise InputError(f"{path}, {error.place}: {error}" if error.place else f"{path}: {error}") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}") from error
    if not rows:
        raise InputError(f'{path} has no rows. Each line should be like {{"answer": "4", "completion": "Answer: 4"}}.')
    return rows


def _row(line: str, origin: Origin, needs: Needs) -> tuple[Attempt, bool | None]:
    row = json.loads(line.removeprefix("\ufeff"), parse_float=_Number)
    if not isinstance(row, dict):
        raise ValueError('expected an object with "answer" and "completion"')
    completion, finished, label = _take(row, "completion"), _flag(row, "finished"), _flag(row, "correct")
    tokens, prompt_ids = _take(row, "completion_ids"), _take(row, "prompt_ids")
    whole, answer = dict(row), _take(row, "answer")
    try:
        gold = _gold(answer)
    except ValueError:
        if needs.gold:
            raise
        gold = as_inline(answer)
    if not isinstance(completion, str):
        raise ValueError('"completion" is missing or is not a string')
    if needs.tests:
        require_suite(whole, needs)
    problem = _problem(_take(row, "problem"))
    record = json.dumps({"columns": whole, "gold": answer})
    origin = replace(origin, record=record, messages=[{"role": "user", "content": problem}], prompt_ids=prompt_ids)
    return Attempt(completion, gold, finished is not False, json.dumps(row), problem, origin, tokens), label


def as_in_training(rows: list[GradedRow], path: Path, prompt: PromptSettings, reading: Reading) -> list[Attempt]:
    """A function or a judge gets each problem as a run reads it. A row that states none stays as it is."""
    cells = {row.line: json.loads(row.attempt.origin.record or "")["columns"] for row in rows}
    read = _problems_in(cells, path, prompt, reading)
    names = list(dict.fromkeys(name for own in cells.values() for name in own))
    attempts = []
    for row in rows:
        attempt = replace(row.attempt, origin=replace(row.attempt.origin, names=names))
        if own := read.get(json.dumps(cells[row.line], sort_keys=True)):
            messages, prefill = (
                messages_for(own["problem"], own["history"], prompt),
                prefill_for(own["history"], prompt),
            )
            origin = replace(attempt.origin, record=own["record"], messages=messages, prefill=prefill)
            attempt = replace(
                attempt, gold=own["answer"], columns=own["columns"], problem=own["problem"], origin=origin
            )
        attempts.append(attempt)
    return attempts


def _problems_in(
    cells: dict[int, dict[str, Any]], path: Path, prompt: PromptSettings, reading: Reading
) -> dict[str, dict[str, Any]]:
    """What the reader of problems makes of each distinct row, by that row as JSON with sorted keys."""
    with TemporaryDirectory() as folder:
        options = reading.model_dump(include=set(Reading.model_fields) - _OF_A_WHOLE_SOURCE)
        source = Source(path=f"{folder}/rows.jsonl", **options)
        if not (asked := {line: own for line, own in cells.items() if _states_a_problem(own, source, prompt)}):
            return {}
        # Any other line repeats a row, which the reader skips, so that a message names the right line.
        previous = asked[min(asked)]
        written = [previous := asked.get(line, previous) for line in range(1, max(asked) + 1)]
        Path(source.path).write_text("\n".join(map(json.dumps, written)))
        needs = Needs(prompt, gold=False, whole_rows=True, is_the_row=True)
        try:
            found = load_problems(source, 0, lambda golds: [True] * len(golds), None, needs)
        except InputError as error:
            raise InputError(str(error).replace(source.path, str(path))) from None
    return {json.dumps(written[own["row"] - 1], sort_keys=True): own for own in found.problems.to_dicts()}


def _states_a_problem(cells: dict[str, Any], source: Source, prompt: PromptSettings) -> bool:
    return bool(prompt.columns) or any(lookup(cells, name) for name in layout_of(tuple(cells), source).problem)


def _take(row: dict[str, Any], name: str) -> Any:
    keys = [name] if name in row else [key for key in row if key.strip().lower() == name]
    return row.pop(keys[0]) if len(keys) == 1 else None


def _gold(value: Any) -> str:
    if isinstance(value, _Number):
        return value.text
    if isinstance(value, list) and value:
        return ", ".join(map(_gold, value))
    if isinstance(value, str | int) and str(value).strip():
        return str(value)
    raise ValueError('"answer" is missing or empty, or is not a string or a number')


def _problem(value: Any) -> str:
    """Of a chat, the user's last message. Other values are for a user's function to make sense of."""
    if isinstance(value, list):
        asked = [turn.get("content") for turn in value if isinstance(turn, dict) and turn.get("role") == "user"]
        value = asked[-1] if asked else None
    return value if isinstance(value, str) else ""


def _flag(row: dict[str, Any], name: str) -> bool | None:
    value = _take(row, name)
    if value is not None and str(value).lower() not in _FLAGS:
        raise ValueError(f'"{name}" must be true or false')
    return _FLAGS.get(str(value).lower())
