import random
from itertools import combinations
from statistics import fmean

import polars as pl
import pytest

from sgpo_core.evaluation.scores import pass_at, rate_interval, score


@pytest.mark.parametrize("successes", range(7))
def test_pass_at_k_is_the_mean_over_all_subsets(successes):
    for k in range(1, 7):
        subsets = combinations([True] * successes + [False] * (6 - successes), k)
        assert pass_at(k, successes, 6) == pytest.approx(fmean(map(any, subsets)))


@pytest.mark.parametrize(("a", "b"), [(0.3, 1.2), (2, 2)])
def test_the_interval_covers_the_true_mean(a, b):
    rng, covered = random.Random(0), 0
    for _ in range(600):
        rates = [fmean(rng.random() < p for _ in range(16)) for p in [rng.betavariate(a, b) for _ in range(30)]]
        low, high = rate_interval(rates)
        covered += low <= a / (a + b) <= high
    assert covered / 600 == pytest.approx(0.95, abs=0.03)


def test_the_interval_keeps_a_width_at_zero():
    assert rate_interval([0.0] * 30) == pytest.approx((0, 0.1135), abs=1e-4)


def test_scores_of_a_small_benchmark():
    grades = pl.DataFrame(
        {
            "problem_id": list("aaaabbbb"),
            "verdict": ["right", "right", "wrong", "cut_off", "right", "wrong", "cut_off", "cut_off"],
            "answer": ["1", "1", "2", None, "5", "6", None, None],
        }
    ).with_columns(finished=pl.col("verdict") != "cut_off", tokens=3)
    result = score(grades)
    assert (result["k"], result["avg"], result["majority"]) == (4, 3 / 8, 0.75)
    assert (result["cut_off"], result["avg_finished"]) == (3 / 8, 3 / 5)
    assert result["pass_at"] == pytest.approx({"1": 3 / 8, "2": (5 / 6 + 1 / 2) / 2, "4": 1})
