"""Gold against answer, through the real grader. The cases are in pairs.txt."""

import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sgpo_core.config.reward import VerifierSettings
from sgpo_core.rewards.grade import Attempt, Verdict
from sgpo_core.rewards.grader import Grader
from sgpo_core.rewards.math.compare import decide, normal_form
from sgpo_core.rewards.verifier import Verifier

LINES = Path(__file__).with_name("pairs.txt").read_text(encoding="utf-8").splitlines()
PAIRS = [re.split(" (==|!=) ", line) for line in LINES if line and not line.startswith("#")]


def test_every_pair_gets_its_label():
    with Grader(Verifier.find(VerifierSettings(timeout_seconds=60)), workers=1) as grader:
        grades = grader.grade(Attempt(f"So it is $\\boxed{{{answer}}}$.", gold) for gold, _, answer in PAIRS)
        assert all(grader.accepts_golds([gold for gold, _, _ in PAIRS]))
    misses = [(pair, grade) for pair, grade in zip(PAIRS, grades, strict=True) if grade.verdict != _label(pair)]
    assert misses == []


def _label(pair):
    return Verdict.of(pair[1] == "==")


@pytest.mark.parametrize(
    ("spellings", "form"),
    [
        (["0.5", r"\dfrac12", "x = 2/4", "5e-1"], "1/2"),
        (["1,200", r"\$1200.00", r"1200 \text{ cm}"], "1200"),
        (["7, 2", r"\{2,7\}", r"2 \text{ and } 7"], "2, 7"),
        ([r"\text{Maria}", "maria"], "maria"),
    ],
)
def test_equal_answers_share_a_normal_form(spellings, form):
    assert {normal_form(spelling) for spelling in spellings} == {form}


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(-(10**30), 10**30), st.sampled_from(["{}", "{:,}", "{}.0", "x = {}", "{:,} \\text{{ kg}}"]))
def test_integers_are_exact_and_need_no_worker(number, spelling):
    assert decide(str(number), spelling.format(number)) is True
    assert decide(str(number + 1), spelling.format(number)) is False
