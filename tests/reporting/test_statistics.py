import numpy as np
import pytest

from sgpo_core.evaluation.comparison import flops_to_reach, paired_difference, t_quantile


def runs(table):
    return [{("b", str(problem)): float(rate) for problem, rate in enumerate(row)} for row in table]


@pytest.mark.parametrize(("degrees", "expected"), [(1, 12.7062), (2, 4.3027), (4, 2.7764), (29, 2.0452), (10**5, 1.96)])
def test_t_quantiles_match_the_tables(degrees, expected):
    assert t_quantile(degrees) == pytest.approx(expected, abs=1e-4)


def test_one_seed_gives_the_paired_t_interval():
    found = paired_difference(runs([[0.6, 0.7, 0.8]]), runs([[0.5, 0.5, 0.5]]))
    margin = 4.3027 * 0.1 / 3**0.5
    assert found["interval"] == pytest.approx([0.2 - margin, 0.2 + margin], abs=1e-4)


def test_many_problems_do_not_hide_few_seeds():
    found = paired_difference(runs([[0.1] * 500, [0.2] * 500, [0.3] * 500]), runs([[0] * 500] * 3))
    assert found["interval"] == pytest.approx([-0.0484, 0.4484], abs=1e-4)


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
