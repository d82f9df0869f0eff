import numpy as np
import pytest

from sgpo_core.evaluation.comparison import flops_to_reach, paired_difference
from sgpo_core.evaluation.intervals import difference_interval


def runs(table):
    return [{("b", str(problem)): float(rate) for problem, rate in enumerate(row)} for row in table]


def test_one_seed_gives_the_interval_over_problems():
    found = paired_difference(runs([[0.6, 0.7, 0.8]]), runs([[0.5, 0.5, 0.5]]))
    assert found["interval"] == pytest.approx(difference_interval([0.1, 0.2, 0.3]))


@pytest.mark.parametrize("problems", [1, 5, 30, 200])
@pytest.mark.parametrize(("seeds", "learned"), [(1, 0.06), (1, 0.5), (3, 0.06)])
def test_intervals_cover_a_gain_that_comes_from_a_few_problems(seeds, learned, problems):
    random, missed = np.random.default_rng(0), 0
    for _ in range(300):
        before = random.beta(0.1, 0.9, problems)
        after = np.where(random.random(problems) < learned, 0.9, before)
        found = paired_difference(*(runs(random.binomial(16, p, (seeds, problems)) / 16) for p in (after, before)))
        low, high = found["interval"] or (-1, 1)
        missed += not low <= 0.8 * learned <= high
    assert missed <= 0.07 * 300


def test_a_large_benchmark_does_not_hide_a_small_one():
    ours = {("large", str(problem)): 0.1 for problem in range(500)} | {("small", "a"): 0.5}
    low, high = paired_difference([ours], [dict.fromkeys(ours, 0.0)])["interval"]
    assert low < -0.3 and high > 0.5


def test_many_problems_do_not_hide_few_seeds():
    found = paired_difference(runs([[0.1] * 500, [0.2] * 500, [0.3] * 500]), runs([[0] * 500] * 3))
    assert found["interval"] == pytest.approx([-0.0485, 0.4485], abs=1e-4)


@pytest.mark.parametrize(("seeds", "seed_spread", "problem_spread"), [(2, 0.05, 0.05), (3, 0, 0), (5, 0.01, 0.2)])
def test_intervals_cover_the_truth(seeds, seed_spread, problem_spread):
    random, nothing, covered = np.random.default_rng(0), runs(np.zeros((seeds, 30))), 0
    for _ in range(400):
        luck = random.normal(0, seed_spread, (seeds, 1)) + random.normal(0, problem_spread, 30)
        low, high = paired_difference(runs(random.normal(0.1, 0.1, (seeds, 30)) + luck), nothing)["interval"]
        covered += low <= 0.1 <= high
    assert covered >= 0.93 * 400


def test_benchmarks_weigh_the_same_and_only_shared_problems_count():
    ours = {("small", "a"): 0.8, ("large", "a"): 0.2, ("large", "b"): 0.2, ("large", "c"): 0.2}
    found = paired_difference([ours | {("large", "d"): 1.0}], [dict.fromkeys(ours, 0.0)])
    assert (found["difference"], found["problems"]) == (pytest.approx(0.5), 4)
    assert paired_difference([ours], runs([[0.5]])) is None


def test_no_spread_gives_no_interval():
    assert paired_difference(runs([[0, 0]] * 2), runs([[0, 0]] * 2))["interval"] is None


def test_a_seed_that_falls_short_stays_in_the_average():
    lucky, unlucky = [(0, 0.1), (10, 0.6), (20, 0.7)], [(0, 0.1), (12, 0.2), (24, 0.3)]
    assert flops_to_reach([lucky], 0.5) == 10
    assert [flops_to_reach([lucky, unlucky], target) for target in (0.1, 0.4, 0.5, 0.6)] == [0, 12, 24, None]
