from itertools import combinations
from statistics import fmean

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from sgpo_core.curriculum.difficulty import difficulty_table, histogram
from sgpo_core.errors import SgpoError
from sgpo_core.evaluation.gain import gain
from sgpo_core.evaluation.intervals import rate_interval
from sgpo_core.evaluation.scores import pass_at, pass_rates, score
from sgpo_core.report.tables import result_tables

VERDICTS = {"r": "right", "w": "wrong", "n": "no_answer", "c": "cut_off", "t": "timeout", "e": "error"}
# Beta distributions of the problems' true pass rates.
SHAPES = {"middling": (2, 2), "many zeros": (0.1, 0.9), "bimodal": (0.1, 0.1), "near 0": (0.05, 2), "near 1": (2, 0.05)}


def graded(*problems):
    """A letter for each sample's verdict."""
    rows = [(str(number), VERDICTS[letter]) for number, letters in enumerate(problems) for letter in letters]
    verdict = pl.col("verdict")
    return pl.DataFrame(rows, ["problem_id", "verdict"], orient="row").with_columns(
        answer=pl.when(~verdict.is_in(["cut_off", "no_answer"])).then(verdict),
        finished=verdict != "cut_off",
        tokens=3,
        prompt_tokens=2,
    )


@pytest.mark.parametrize("successes", range(7))
def test_pass_at_k_is_the_mean_over_all_subsets(successes):
    for k in range(1, 7):
        subsets = combinations([True] * successes + [False] * (6 - successes), k)
        assert pass_at(k, successes, 6) == pytest.approx(fmean(map(any, subsets)))


@pytest.mark.parametrize("problems", [1, 5, 30, 300])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_interval_covers_the_true_mean(shape, problems):
    (a, b), random = SHAPES[shape], np.random.default_rng(0)
    rates = random.binomial(16, random.beta(a, b, (1000, problems))) / 16
    low, high = np.array([rate_interval(row) for row in rates]).T
    assert np.mean((low <= a / (a + b)) & (a / (a + b) <= high)) >= 0.94
    if problems == 300:
        assert np.mean(high - low) < 1.3 * 2 * 1.96 * rates.mean(axis=1).std()


@pytest.mark.parametrize(("right", "problems"), [(0, 1), (1, 1), (2, 5), (0, 30), (7, 30), (30, 30)])
def test_one_sample_a_problem_gives_the_exact_binomial_interval(right, problems):
    exact = binomtest(right, problems).proportion_ci()
    assert rate_interval([1.0] * right + [0.0] * (problems - right)) == pytest.approx(tuple(exact))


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


def test_a_verifiers_error_is_neither_right_nor_wrong():
    grades = graded("reee", "eeee", "rwwt", "eecn")
    assert pass_rates(grades) == {"0": 1, "2": 1 / 4, "3": 0}
    result = score(grades)
    assert (result["k"], result["problems"], result["avg"]) == (4, 3, 1.25 / 3)
    assert (result["majority"], result["avg_finished"], result["cut_off"]) == (1 / 3, 2 / 6, 1 / 16)
    assert result["pass_at"] == pytest.approx({"1": 1.25 / 3, "2": 1.5 / 3, "4": 2 / 3})
    table = difficulty_table(grades)
    counts = table.select("problem_id", "successes", "samples", "pass_rate", "tokens", "errors").rows()
    assert counts == [("0", 1, 1, 1, 3, 3), ("2", 1, 4, 0.25, 12, 0), ("3", 0, 2, 0, 6, 2)]
    assert [row["bucket"] for row in histogram(table, 0.75)] == ["unsolved", "4", "trivial"]


@pytest.mark.parametrize("summarise", [score, pass_rates, difficulty_table])
def test_nothing_but_errors_gives_no_result(summarise):
    with pytest.raises(SgpoError, match="failed on every sample"):
        summarise(graded("ee", "ee"))


@pytest.mark.parametrize(
    ("base", "final", "format_", "skill"),
    [
        (["rwcn"], ["rrww"], 0.25, 0),
        (["rwww"], ["rrrw"], 0, 0.5),
        (["rwcc"], ["rrrr"], 0.375, 0.375),
        (["cccc"], ["rrrw"], 0.75, 0),
        (["rwee", "eeee"], ["rrww", "rrrr"], 0, 0),
        # Accuracy among all finished answers falls from 0.8 to 0.5, only because the hard problem is now finished.
        (["rrrr", "wccc"], ["rrrr", "wwww"], 0, 0),
    ],
)
def test_a_gain_is_split_into_format_and_skill(base, final, format_, skill):
    found = gain(graded(*base), graded(*final))
    assert (found["format"]["difference"], found["skill"]["difference"]) == pytest.approx((format_, skill))


@given(st.lists(st.tuples(*[st.text("rwnct", min_size=4, max_size=4)] * 2), min_size=1, max_size=6))
def test_the_parts_add_up_to_the_change_in_the_score(problems):
    base, final = (graded(*own) for own in zip(*problems, strict=True))
    found, undone = gain(base, final), gain(final, base)
    change = score(final)["avg"] - score(base)["avg"]
    assert found["total"]["difference"] == pytest.approx(change)
    assert found["format"]["difference"] + found["skill"]["difference"] == pytest.approx(change)
    for part in ("total", "format", "skill"):
        low, high = found[part]["interval"]
        assert -1 <= low <= found[part]["difference"] <= high <= 1
        assert undone[part]["interval"] == pytest.approx([-high, -low])


def test_a_model_that_only_learns_to_finish_shows_no_skill():
    random = np.random.default_rng(0)
    accuracy = random.beta(0.5, 1, 500)

    def sampled(finishing):
        chances = [(f * a, f * (1 - a), 1 - f) for f, a in zip(finishing, accuracy, strict=True)]
        return graded(*(random.choice(list("rwc"), 16, p=own) for own in chances))

    base, final = sampled(0.05 + 0.6 * accuracy), sampled(np.ones(500))
    assert score(final)["avg_finished"] < score(base)["avg_finished"] - 0.1
    found = gain(base, final)
    assert found["skill"]["interval"][0] < 0 < found["skill"]["interval"][1] < 0.03
    assert found["format"]["interval"][0] > 0.1


def test_the_tables_show_the_split_if_the_result_has_it():
    gains = {"a": gain(graded("rwcc", "cccc"), graded("rrrr", "wwww")), "b": gain(graded("r", "e"), graded("e", "r"))}
    [table] = result_tables({"gains": gains})
    assert [row[:3] for row in table.rows] == [
        ("a", "total", "+0.375"),
        ("a", "format", "+0.188"),
        ("a", "skill", "+0.188"),
    ]
    assert "On 1 of 2 in a" in table.note
