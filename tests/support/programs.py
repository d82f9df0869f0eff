"""Grades one program."""

import json
from shutil import which

import pytest

from sgpo_core.config.reward import VerifierSettings
from sgpo_core.rewards.grade import Attempt, Origin
from sgpo_core.rewards.grader import Grader
from sgpo_core.rewards.verifier import Verifier

needs_sandbox = pytest.mark.skipif(not (which("bwrap") and which("gcc")), reason="needs bubblewrap and gcc")
C = {"file": "main.c", "compile": "gcc -o main main.c", "run": "./main"}


def attempt(answer, row):
    return Attempt(answer, "", origin=Origin(record=json.dumps({"columns": row})))


def graded(answer, row, verify=False, **settings):
    with Grader(Verifier(VerifierSettings(verifier="code", **settings)), workers=1) as grader:
        if verify:
            grader.verify_setup()
        return grader.submit(attempt(answer, row)).result()
