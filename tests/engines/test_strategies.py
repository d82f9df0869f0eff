"""The rules of `frugal`, `knapsack` and `greso`, on made-up rewards."""

from itertools import product
from math import sqrt

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sgpo_core.rl.strategies.frugal import LikeliestRight
from sgpo_core.rl.strategies.greso import Greso
from sgpo_core.rl.strategies.knapsack import Knapsack, allocate
from sgpo_core.training.groups import Completion, Group
from sgpo_core.training.options import UpdateOptions
from sgpo_core.training.packing import examples_with_signal


def graded(problem_id, right, logprobs=None):
    rollouts = [Completion([index], [logprob]) for index, logprob in enumerate(logprobs or [-1.0] * len(right))]
    return Group(problem_id, [0], rollouts, list(map(float, right)), list(map(bool, right)))


def test_frugal_keeps_a_mixed_groups_likeliest_right_answer():
    groups = [graded("a", [1, 0, 1, 1], [-3, -1, -2, -4]), graded("b", [0, 0]), graded("c", [1, 1, 0], [-2, -1, 0])]
    groups.append(graded("d", [1, 1]))
    kept = LikeliestRight([], 3, cooling=0.7).observe(groups)
    assert [(group.problem_id, group.rollouts) for group in kept] == [
        ("a", [groups[0].rollouts[2]]),
        ("c", [groups[2].rollouts[1]]),
    ]


@given(st.lists(st.integers(0, 16), min_size=1, max_size=40), st.integers(2, 32))
def test_knapsack_spends_its_whole_budget_within_the_limits(successes, each):
    sizes = allocate([count / 16 for count in successes], each * len(successes))
    assert all(2 <= size <= 128 for size in sizes)
    assert sum(sizes) == each * len(successes) or (sum(sizes) < each * len(successes) and 128 in sizes)


def test_knapsack_finds_the_best_split_among_mixed_problems():
    rates = [1 / 16, 0.5, 13 / 16]

    def value(sizes):
        return sum((1 - p**n - (1 - p) ** n) * p * (1 - p) ** 2 for p, n in zip(rates, sizes, strict=True))

    best = max((sizes for sizes in product(range(2, 21), repeat=3) if sum(sizes) == 24), key=value)
    assert allocate(rates, 24) == list(best)


def test_what_mixed_problems_do_not_need_goes_to_the_unsolved_or_else_the_solved():
    assert allocate([0.5, 0, 0, 1], 32) == [3, 14, 13, 2]
    assert allocate([0.5, 1], 16) == [3, 13]


def test_knapsack_waits_for_eight_rewards_remembers_sixteen_and_clips_advantages():
    source = Knapsack([("a", 8), ("b", 8), ("c", 8)], 3)
    batch = source.observe([graded("a", [1] + [0] * 49), graded("b", [0, 1] * 4), graded("c", [0] * 7)])
    assert [draw.size for draw in source.next()] == [13, 3, 8]
    advantages = [example.advantage for example in examples_with_signal(batch[:1], UpdateOptions(1, 1))]
    assert advantages == pytest.approx([5] + [-1 / sqrt(49)] * 49)


@pytest.mark.parametrize(("streak", "share"), [(0, 1), (1, 0.8), (3, 0.512), (-2, 0.25), (-30, 0.01)])
def test_greso_samples_a_problem_less_often_the_longer_it_gave_no_gradient(streak, share):
    rows = [(str(n), 8) for n in range(4000)]
    known = {"streaks": {name: streak for name, _ in rows}, "percents": {"right": 80, "wrong": 50}}
    drawn = sum(map(len, iter(Greso(rows, 100, max_rounds=1, **known).next, [])))
    assert drawn / 4000 == pytest.approx(share, abs=4 * sqrt(share * (1 - share) / 4000))


def test_greso_skips_nothing_and_adjusts_nothing_in_the_first_epoch():
    rows, outcomes = [(name, 2) for name in "abc"], [graded("a", [1, 1]), graded("b", [0, 0]), graded("c", [0, 1])]
    first = Greso(rows, 3, max_rounds=1)
    assert len(first.next()) == 3 and first.observe(outcomes) == outcomes[2:]
    assert first.state["percents"] == {"right": 50, "wrong": 50}
    second = Greso(rows, 3, max_rounds=1, **first.state | {"position": 0})
    second.next()
    second.observe([graded("a", [1, 1]), graded("b", [1, 1]), graded("c", [0, 1])])
    assert second.state["streaks"] == {"a": 2, "b": 1, "c": 0}
    assert second.state["percents"] == {"right": 49, "wrong": 51}
