"""`sgpo grade`: verdicts for a JSON Lines file of {answer, completion}."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

from rich.console import Console

from sgpo_core.config.reward import VerifierSettings
from sgpo_core.rewards import Attempt, Grader, Verdict


def grade_file(file: str, settings: VerifierSettings) -> dict[str, Any]:
    rows = [json.loads(line) for line in Path(file).read_text().split("\n") if line.strip()]
    with Grader(settings) as grader:
        grades = grader.grade(Attempt(row["completion"], str(row["answer"])) for row in rows)
    counts = Counter(grade.verdict.value for grade in grades)
    return {"verdicts": [grade.verdict is Verdict.RIGHT for grade in grades], "counts": counts}


def show(result: dict[str, Any], console: Console) -> None:
    console.print(result["counts"])
