"""The code verifier: `python benchmarks/programs.py MBPP.jsonl`, with the file as mxeval carries it."""

import argparse
import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

from sgpo_core.config.reward import VerifierSettings
from sgpo_core.rewards.grade import Attempt, Origin, Verdict
from sgpo_core.rewards.grader import Grader
from sgpo_core.rewards.verifier import Verifier

C = {"file": "main.c", "compile": "gcc -O1 -o main main.c", "run": "./main", "score": "speed"}
REPEATS = 10
RIVAL = """
import random, time
while True:
    sorted(random.random() for _ in range(10**5))
    time.sleep(random.random() / 20)
"""


def attempt(program, row):
    return Attempt(program, "", origin=Origin(record=json.dumps({"columns": row})))


def references(file):
    """The time is that of the sandboxes and of sgpo's own process."""
    rows = [json.loads(line) for line in file.read_text().splitlines()]
    started = sum(os.times()[:4])
    with Grader(Verifier(VerifierSettings(verifier="code")), workers=1) as grader:
        grades = grader.grade(attempt(row["canonical_solution"], row) for row in rows)
    seconds = (sum(os.times()[:4]) - started) / len(rows)
    failed = [row["task_id"] for row, grade in zip(rows, grades, strict=True) if grade.verdict is not Verdict.RIGHT]
    print(
        f"{len(rows) - len(failed)} of {len(rows)} references pass, in {seconds:.3f} processor seconds each: {failed}"
    )


def looping(millions):
    loop = f"for (long i = 0; i < {millions}000000; i++) x = x * 31 + 7;"
    return f'#include <stdio.h>\nint main() {{ volatile unsigned x = 1; {loop} puts("done"); }}'


def speeds(rivals):
    """Programs that do 1, 1/2 and 1/4 of the reference's work, while others compete for the core."""
    row = {"tests": [{"input": "", "output": "done"}], "reference": looping(40)}
    others = [subprocess.Popen([sys.executable, "-c", RIVAL]) for _ in range(rivals)]
    try:
        with Grader(Verifier(VerifierSettings(verifier="code", code=C)), workers=1) as grader:
            for millions in (40, 20, 10):
                rewards = Counter(grade.reward for grade in grader.grade([attempt(looping(millions), row)] * REPEATS))
                print(f"{rivals} rivals, {40 // millions} times as fast: {dict(rewards)}", flush=True)
    finally:
        for other in others:
            other.kill()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mbpp", type=Path)
    parser.add_argument("--parts", nargs="+", default=["references", "speeds"], choices=["references", "speeds"])
    arguments = parser.parse_args()
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    if "references" in arguments.parts:
        references(arguments.mbpp)
    for rivals in (0, 3) if "speeds" in arguments.parts else ():
        speeds(rivals)
