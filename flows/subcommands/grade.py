"""`sgpo grade`: verdicts for a JSON Lines file of {answer, completion}."""

import json
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from sgpo.flows.terminal import Output, Shown, TerminalEvents
from sgpo_core.config.load import load_settings
from sgpo_core.config.reward import AddedFunction, RewardSettings
from sgpo_core.errors import InputError
from sgpo_core.problems.cells import as_inline
from sgpo_core.problems.cleaning.suites import require_suite
from sgpo_core.problems.formats.rows import Malformed
from sgpo_core.problems.formats.text import decoded, lines
from sgpo_core.problems.problem_set import Needs, Unusable
from sgpo_core.report.tables import Table
from sgpo_core.rewards.code.grader import with_tests
from sgpo_core.rewards.grade import Attempt, Failure, Origin, Verdict
from sgpo_core.rewards.grader import Grader
from sgpo_core.rewards.health import Health
from sgpo_core.rewards.verifier import Verifier

SHOWN_LINES = 20
_FLAGS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


class _Number(float):
    """A JSON decimal that remembers its digits, so that a gold is not rounded on its way in."""

    def __init__(self, text: str) -> None:
        self.text = text


def grade(arguments: Namespace) -> Output:
    result = grade_file(arguments.file, load_settings(None, arguments.overrides).reward)
    return result, shown(result)


def grade_file(file: str, settings: RewardSettings) -> dict[str, Any]:
    with Grader(Verifier.find(settings)) as grader:
        if warning := grader.verify_setup():
            TerminalEvents().say(f"reward.verifier: {warning}")
        rows = _read(Path(file).expanduser(), _needs(grader))
        grades = grader.grade(attempt for _, attempt, _ in rows)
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
        result["functions"] = {
            added.label: _scores(settings, added, [row[1] for row in rows]) for added in settings.functions
        }
    labelled = [
        (line, label, right) for (line, _, label), right in zip(rows, verdicts, strict=True) if label is not None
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
    with Grader(Verifier.find(settings.as_verifier(added), is_added=True)) as grader:
        grader.verify_setup()
        futures = [future for attempt in attempts for future in grader.scores([attempt])]
        scores = [future.result() for future in futures]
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
    if grader.settings.verifier == "environment":
        raise InputError("An environment scores its own episodes, so `sgpo grade` cannot ask it about a text.")
    needs = Needs(gold=not grader.reads_rows)
    return with_tests(needs, grader.settings) if grader.verifier.runs_programs else needs


def _read(path: Path, needs: Needs) -> list[tuple[int, Attempt, bool | None]]:
    """Each row's line number, attempt and label."""
    rows = []
    try:
        with path.open("rb") as stream, decoded(stream, notes=[]) as text:
            for number, line in enumerate(lines(text), start=1):
                try:
                    if line.strip():
                        rows.append((number, *_row(line, Origin(source=path.stem, place=f"line {number}"), needs)))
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
    whole, answer, completion = dict(row), _take(row, "answer"), _take(row, "completion")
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
    finished, label = _flag(row, "finished"), _flag(row, "correct")
    # A user's function finds the problem among the columns too.
    columns, problem = json.dumps(row), _problem(_take(row, "problem"))
    record = json.dumps({"columns": whole, "gold": answer})
    origin = replace(origin, record=record, messages=[{"role": "user", "content": problem}])
    return Attempt(completion, gold, finished is not False, columns, problem, origin), label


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
