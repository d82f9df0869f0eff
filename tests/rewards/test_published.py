"""Agreement with public labelled sets."""

import json
from pathlib import Path

import pytest

from sgpo_core.config.reward import VerifierSettings
from sgpo_core.rewards.grade import Attempt, Verdict
from sgpo_core.rewards.grader import Grader
from sgpo_core.rewards.verifier import Verifier

DATA = Path(__file__).parents[3] / "shared" / "data"
pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason="the public data sets are not in ../shared/data")


@pytest.fixture(scope="module")
def grader():
    with Grader(Verifier.find(VerifierSettings(timeout_seconds=60)), workers=1) as grader:
        yield grader


def rows(name):
    return [json.loads(line) for line in (DATA / name).read_bytes().splitlines()]


@pytest.mark.parametrize(
    ("name", "disputed"),
    # Eight completions box "4:30 p.m." against the gold "4:30 p.m.", and are labelled wrong.
    [("gsm8k_openai", []), ("edge_cases", []), ("math_qwen", [r"\text{4:30 p.m.}"] * 8)],
)
def test_labels(grader, name, disputed):
    labelled = rows(f"graded/{name}.jsonl")
    grades = grader.grade(Attempt(row["completion"], row["answer"]) for row in labelled)
    pairs = zip(labelled, grades, strict=True)
    assert [row["answer"] for row, grade in pairs if (grade.verdict is Verdict.RIGHT) != row["correct"]] == disputed


@pytest.mark.parametrize("verifier", ["math", "choice"])
def test_reported_cases(verifier):
    cases = [
        row for row in rows("graded/reported_cases.jsonl") if row["kind"].startswith("choice") == (verifier != "math")
    ]
    with Grader(Verifier.find(VerifierSettings(verifier=verifier, timeout_seconds=60)), workers=1) as grader:
        grades = grader.grade(
            Attempt(row["completion"], row["answer"], problem=row.get("problem", "")) for row in cases
        )
    assert [grade.verdict is Verdict.RIGHT for grade in grades] == [row["correct"] for row in cases] != []


def test_math500_accepts_its_golds_and_solutions(grader):
    problems = rows("problems/math500.jsonl")
    assert all(grader.accepts_golds([row["answer"] for row in problems]))
    grades = grader.grade(Attempt(row["solution"], row["answer"], problem=row["problem"]) for row in problems)
    assert {grade.verdict for grade in grades} == {Verdict.RIGHT}
