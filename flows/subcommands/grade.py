"""`sgpo grade`: verdicts for a JSON Lines file of {answer, completion}."""

import json
from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from sgpo.flows.terminal import Output, Shown, TerminalEvents
from sgpo_core.config.data import ProblemSource, Reading, Source
from sgpo_core.config.load import load_settings
from sgpo_core.config.prompt import PromptSettings
from sgpo_core.config.reward import AddedFunction, RewardSettings
from sgpo_core.config.settings import Settings
from sgpo_core.errors import InputError
from sgpo_core.problems import load_problems, messages_for
from sgpo_core.problems.cells import as_inline, lookup
from sgpo_core.problems.cleaning.suites import require_suite
from sgpo_core.problems.columns import layout_of
from sgpo_core.problems.formats.rows import Malformed
from sgpo_core.problems.formats.text import decoded, lines
from sgpo_core.problems.problem_set import Needs, Unusable
from sgpo_core.problems.prompts.render import prefill_for
from sgpo_core.report.tables import Table
from sgpo_core.rewards.code.grader import with_tests
from sgpo_core.rewards.grade import Attempt, Failure, Origin, Score, Verdict
from sgpo_core.rewards.grader import Grader
from sgpo_core.rewards.health import Health
from sgpo_core.rewards.verifier import Verifier

SHOWN_LINES = 20
_BARE, _PLAIN = PromptSettings(template="{problem}"), Reading()
_OF_A_WHOLE_SOURCE = {"config", "split", "encoding", "where", "include", "exclude", "gym"}
_FLAGS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


class _Row(NamedTuple):
    line: int
    attempt: Attempt
    label: bool | None


class _Number(float):
    """A JSON decimal that remembers its digits, so that a gold is not rounded on its way in."""

    def __init__(self, text: str) -> None:
        self.text = text


def grade(arguments: Namespace) -> Output:
    settings = load_settings(Settings(), arguments.overrides)
    result = grade_file(arguments.file, settings.reward, settings.prompt_for(ProblemSource(path="-")), settings.data)
    return result, shown(result)


def grade_file(
    file: str, settings: RewardSettings, prompt: PromptSettings = _BARE, reading: Reading = _PLAIN
) -> dict[str, Any]:
    with Grader(Verifier.find(settings)) as grader:
        grader.verify_setup()
        rows = _read(path := Path(file).expanduser(), _needs(grader), prompt, reading.encoding)
        written = [row.attempt for row in rows]
        is_scored = grader.verifier.gives_numbers
        as_trained = _as_in_training(rows, path, prompt, reading) if is_scored or settings.functions else written
        grades = grader.grade(as_trained if is_scored else written)
        if grader.doubt:
            TerminalEvents().say(grader.doubt)
        # Some failures are a result to show. Nothing but errors is a broken verifier.
        if {grade.verdict for grade in grades} - {Verdict.CUT_OFF, Verdict.NO_ANSWER} == {Verdict.ERROR}:
            Health(settings).check(grades)
    verdicts = [grade.verdict is Verdict.RIGHT for grade in grades]
    counts = Counter(grade.verdict for grade in grades)
    result: dict[str, Any] = {
        "verdicts": verdicts,
        "answers": [grade.answer for grade in grades],
        "counts": {
            verdict.value: counts[verdict]
            for verdict in Verdict
            if counts[verdict] or verdict is not Verdict.NOT_APPLICABLE
        },
        "first_error": next((grade.error for grade in grades if grade.error), None),
    }
    if grader.verifier.gives_numbers or grader.verifier.runs_programs:
        result["scores"] = [grade.score for grade in grades]
    if settings.functions:
        result["functions"] = {added.label: _scores(settings, added, as_trained) for added in settings.functions}
    labelled = [
        (row.line, row.label, right) for row, right in zip(rows, verdicts, strict=True) if row.label is not None
    ]
    if labelled:
        result["agreement"] = {
            "labelled": len(labelled),
            "agreed": sum(label == right for _, label, right in labelled),
            "accepted_wrong_lines": [line for line, label, right in labelled if right and not label],
            "refused_right_lines": [line for line, label, right in labelled if label and not right],
        }
    return result


def _scores(settings: RewardSettings, added: AddedFunction, attempts: list[Attempt]) -> list[float | None]:
    """The answers to one problem are a group, and go in one call."""
    groups = defaultdict(list)
    for place, attempt in enumerate(attempts):
        groups[attempt.origin.record].append(place)
    with Grader(Verifier.find(settings.as_verifier(added), is_added=True)) as grader:
        grader.verify_setup()
        futures: dict[int, Future[Score]] = {}
        for places in groups.values():
            futures |= zip(places, grader.scores([attempts[place] for place in places]), strict=True)
        scores = [futures[place].result() for place in range(len(attempts))]
    for failure in (score for score in scores if isinstance(score, Failure)):
        raise InputError(failure.message)
    return [score for score in scores if not isinstance(score, Failure)]


def shown(result: dict[str, Any]) -> Iterator[Shown]:
    total = len(result["verdicts"])
    rows = [(name.replace("_", " "), f"{count:,}", f"{count / total:.1%}") for name, count in result["counts"].items()]
    yield Table("Verdicts", ("verdict", "completions", "share"), rows)
    for name, scores in {"the verifier": result.get("scores", ()), **result.get("functions", {})}.items():
        if numbers := [score for score in scores if score is not None]:
            yield f"Scores of {name}: from {min(numbers):g} to {max(numbers):g}, with a mean of {fmean(numbers):.3f}."
    if result["first_error"]:
        yield f"First error: {result['first_error']!r}"
    if agreement := result.get("agreement"):
        agreed, labelled = agreement["agreed"], agreement["labelled"]
        yield f"Agrees with {agreed:,} of {labelled:,} labels ({agreed / labelled:.2%})."
        for key, what in (("accepted_wrong", "Accepted, labelled wrong"), ("refused_right", "Refused, labelled right")):
            if numbers := agreement[f"{key}_lines"]:
                more = f" and {len(numbers) - SHOWN_LINES:,} more" if len(numbers) > SHOWN_LINES else ""
                yield f"{what}: lines {', '.join(map(str, numbers[:SHOWN_LINES]))}{more}"


def _needs(grader: Grader) -> Needs:
    if grader.verifier.kind.needs_an_episode:
        raise InputError("An environment scores its own episodes, so `sgpo grade` cannot ask it about a text.")
    needs = Needs(gold=not grader.reads_rows)
    return with_tests(needs, grader.settings) if grader.verifier.runs_programs else needs


def _read(path: Path, needs: Needs, prompt: PromptSettings, encoding: str | None) -> list[_Row]:
    rows = []
    try:
        with path.open("rb") as stream, decoded(stream, encoding) as text:
            for number, line in enumerate(lines(text), start=1):
                try:
                    if line.strip():
                        origin = Origin(source=path.stem, place=f"line {number}", prefill=prompt.prefill or "")
                        rows.append(_Row(number, *_row(line, origin, needs)))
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


def _as_in_training(rows: list[_Row], path: Path, prompt: PromptSettings, reading: Reading) -> list[Attempt]:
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
