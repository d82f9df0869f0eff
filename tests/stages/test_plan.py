import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sgpo_core.config.plan import PlanSettings
from sgpo_core.curriculum.difficulty import advice
from sgpo_core.curriculum.plan import sgpo_plan, uniform_plan
from sgpo_core.errors import InputError
from sgpo_core.stages.given_table import GivenTable


def table(counts, samples=8):
    """From how many problems have each number of successes."""
    successes = [value for value, problems in counts.items() for _ in range(problems)]
    return pl.DataFrame({"problem_id": [f"p{n}" for n in range(len(successes))], "successes": successes}).with_columns(
        samples=samples
    )


def plan(counts, seed=0, samples=8, **options):
    return sgpo_plan(table(counts, samples), PlanSettings(**options), seed)


def unsolved_by_phase(made):
    return [set(rows.filter("unsolved")["problem_id"]) for rows in made.rows.partition_by("epoch", "phase")]


def test_the_papers_worked_example():
    made = plan({8: 700, 7: 585, 6: 857, 5: 1000, 4: 1000, 3: 1000, 2: 1587, 1: 2081, 0: 5306}, epochs=2)
    summary = made.summary()
    assert (summary["trivial"], summary["unsolved"]) == (1285, 5306)
    assert [(p["epoch"], p["group_size"], p["learnable"], p["unsolved"]) for p in summary["phases"]] == [
        (epoch, size, learnable, 531) for epoch in (1, 2) for size, learnable in ((2, 3857), (4, 1587), (8, 2081))
    ]
    first, second = made.rows.partition_by("epoch", include_key=False)
    assert first["group_size"].sum() == 2 * (3857 + 531) + 4 * (1587 + 531) + 8 * (2081 + 531) == 38144
    assert first.equals(second)
    assert len({frozenset(drawn) for drawn in unsolved_by_phase(made)}) == 1


@pytest.mark.parametrize(
    ("successes", "samples", "threshold", "size"),
    [
        (2, 16, 0.75, 8),
        (3, 16, 0.75, 4),
        (4, 16, 0.75, 4),
        (5, 16, 0.75, 2),
        (12, 16, 0.75, 2),
        (13, 16, 0.75, None),
        (1, 5, 0.75, 4),
        (7, 10, 0.7, 2),
        (57, 100, 0.57, 2),
        (8, 8, 1.0, 2),
        (2, 8, 0.2, None),
    ],
)
def test_boundaries_are_on_the_pass_rate(successes, samples, threshold, size):
    sizes = plan({successes: 3}, samples=samples, threshold=threshold).rows["group_size"].to_list()
    assert sizes == ([size] * 3 if size else [])


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.floats(0, 1), st.floats(0, 1), st.integers(0, 99), st.booleans())
def test_a_larger_alpha_only_adds_problems(one, other, seed, redraw):
    small, large = (plan({0: 57, 1: 2, 4: 2}, seed, alpha=a, redraw_unsolved=redraw) for a in sorted((one, other)))
    for fewer, more in zip(unsolved_by_phase(small), unsolved_by_phase(large), strict=True):
        assert fewer <= more
        assert len(more) == round(max(one, other) * 57)


def test_the_tables_order_does_not_matter_and_the_seed_does():
    rows, options = table({0: 40, 1: 9, 2: 9, 4: 9}), PlanSettings()
    assert sgpo_plan(rows, options, 0).rows.equals(sgpo_plan(rows.reverse(), options, 0).rows)
    assert not sgpo_plan(rows, options, 0).rows.equals(sgpo_plan(rows, options, 1).rows)


def test_an_empty_bucket_gets_no_phase():
    made = plan({0: 50, 1: 3})
    assert made.empty_buckets == (2, 4)
    assert [phase["group_size"] for phase in made.summary()["phases"]] == [8]


def test_ablations():
    counts = {0: 20, 1: 5, 2: 5, 4: 5, 8: 3}
    shuffled = plan(counts, curriculum=False).rows
    assert shuffled["phase"].n_unique() == 1
    assert not shuffled["group_size"].is_sorted()
    assert shuffled["group_size"].sum() == plan(counts).rows["group_size"].sum()
    assert set(plan(counts, adaptive_groups=False, group_size=6).rows["group_size"]) == {6}
    assert [(p["learnable"], p["unsolved"]) for p in plan(counts, filter=False).summary()["phases"]] == [
        (8, 0),
        (5, 0),
        (5, 20),
    ]
    assert len({frozenset(drawn) for drawn in unsolved_by_phase(plan(counts, alpha=0.5, redraw_unsolved=True))}) == 3


def test_a_uniform_plan_has_every_problem_in_each_epoch():
    ids = table({0: 30})["problem_id"]
    first, second = uniform_plan(ids, PlanSettings(strategy="grpo", group_size=4, epochs=2), 0).rows.partition_by(
        "epoch"
    )
    assert sorted(first["problem_id"]) == sorted(second["problem_id"]) == sorted(ids)
    assert first["problem_id"].to_list() != second["problem_id"].to_list()
    assert set(first["group_size"]) == {4}


@pytest.mark.parametrize(
    ("successes", "cut_offs", "no_answers", "expected"),
    [
        (8, 0, 0, "harder problems"),
        (0, 8, 0, "sampling.max_tokens"),
        (0, 0, 8, "reward.extract"),
        (0, 0, 0, "never solved"),
    ],
)
def test_advice_fits_the_evidence(successes, cut_offs, no_answers, expected):
    assert expected in advice(table({successes: 4}).with_columns(cut_offs=cut_offs, no_answers=no_answers), 0.75)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.drop("samples"), "lacks the column samples"),
        (lambda t: t.clear(), "no rows"),
        (lambda t: t.with_columns(successes=9), "row 1, needs 0 <= successes"),
        (lambda t: t.with_columns(successes=0.5), "whole number"),
        (lambda t: t.with_columns(successes=float("nan")), "row 1"),
        (lambda t: t.with_columns(successes=pl.lit("1")), "whole numbers"),
        (lambda t: t.with_columns(successes=pl.Series([1, None])), "row 2, has an empty value"),
        (lambda t: t.with_columns(problem_id=1), "row 2, repeats"),
    ],
)
def test_a_bad_table_is_refused(tmp_path, change, message):
    change(table({1: 2})).write_parquet(tmp_path / "table.parquet")
    with pytest.raises(InputError, match=message):
        GivenTable(tmp_path / "table.parquet").read()
