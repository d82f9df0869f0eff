"""Rate and agreement of the grader and of plain math-verify: python benchmarks/grading.py LABELLED.jsonl"""

import argparse
import json
import os
import time
from collections.abc import Callable
from pathlib import Path

from math_verify import parse, verify

from sgpo_core.config.reward import VerifierSettings
from sgpo_core.rewards.grade import Attempt, Verdict
from sgpo_core.rewards.grader import Grader
from sgpo_core.rewards.verifier import Verifier


def ours(rows: list[dict]) -> list[bool]:
    """From a cold start: no remembered answers, and any worker's start-up is counted."""
    with Grader(Verifier.find(VerifierSettings()), workers=1) as grader:
        grades = grader.grade(Attempt(row["completion"], row["answer"]) for row in rows)
    return [grade.verdict is Verdict.RIGHT for grade in grades]


def plain(rows: list[dict]) -> list[bool]:
    return [verify(parse(f"${row['answer']}$"), parse(row["completion"])) for row in rows]


def measure(name: str, grade: Callable[[list[dict]], list[bool]], rows: list[dict]) -> float:
    wall, cpu = time.perf_counter(), sum(os.times()[:4])
    verdicts = grade(rows)
    wall, cpu = time.perf_counter() - wall, sum(os.times()[:4]) - cpu
    agreed = sum(verdict == row["correct"] for verdict, row in zip(verdicts, rows, strict=True))
    print(f"{name:12} {agreed}/{len(rows)} agree  {wall:.2f} s wall  {cpu:.2f} s CPU  {len(rows) / cpu:,.0f}/CPU s")
    return cpu


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="JSON Lines of {answer, completion, correct}")
    labelled = [json.loads(line) for line in parser.parse_args().file.read_bytes().splitlines()]
    plain(labelled[:1])  # Its first call builds the parser.
    fast, slow = measure("sgpo", ours, labelled), measure("math-verify", plain, labelled)
    print(f"{slow / fast:.1f} times math-verify's rate, by CPU time")
