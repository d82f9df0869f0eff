"""A run that collapses says so."""

from pathlib import Path

import polars as pl
import pytest

from sgpo_core.evaluation.collapse import collapse
from support.runs import Heard, run

FALLING, STEADY = pl.Series([1.0] * 5 + [0.1] * 5), pl.Series([1.0] * 10)
SAME = "the same problems every time"


def grades(successes):
    rows = [(str(n), "right" if index < own else "wrong") for n, own in enumerate(successes) for index in range(4)]
    return pl.DataFrame(rows, ["problem_id", "verdict"], orient="row")


@pytest.mark.parametrize(
    ("before", "after", "entropies", "sign"),
    [
        ([2] * 60, [4, 0] * 30, STEADY, "pass@4 fell from 1.00 to 0.50 while avg@4 went from 0.50 to 0.50"),
        ([4, 0] * 30, [4, 0] * 30, FALLING, "the entropy fell from 1 to 0.1 while avg@4 went from 0.50 to 0.50"),
        (
            [1, 0] * 30,
            [4, 0] * 30,
            STEADY,
            "avg@4 went from 0.12 to 0.50, but pass@4 is only 0.50, so it fails " + SAME,
        ),
        ([1] * 60, [3] * 60, FALLING, None),
        ([4] * 60, [4] * 60, FALLING, None),
        ([2] * 60, [2] * 58 + [0, 4], STEADY, None),
        ([2] * 60, [2] * 60, FALLING[:3], None),
    ],
    ids=["narrower", "stuck", "hardened", "learning", "mastered", "luck", "short"],
)
def test_only_a_narrower_policy_that_gains_nothing_has_collapsed(before, after, entropies, sign):
    assert collapse(grades(before), grades(after), entropies) == sign


def test_a_run_names_the_setting_to_try(recipe, finished):
    result = run(recipe, finished, "plan.strategy=frugal", "train.lr=0.1", events=(heard := Heard()))
    assert "pass@16 fell" in result["collapse"] and 'Try plan.strategy="online"' in result["collapse"]
    assert result["collapse"] in heard.messages and "The policy collapsed" in Path(result["report"]).read_text()
