"""Benchmark problems inside a training set."""

import polars as pl
import pytest

from sgpo_core.problems import find_overlap

SHORT = "What is 3 + 4?"
LONG = "A train covers $\\dfrac{3}{4}$ of a 120 km trip in 2 hours. How many hours does the whole trip take?"


@pytest.mark.parametrize(
    ("train", "benchmark", "found"),
    [
        (SHORT, SHORT, True),
        ("what is $3+4$", SHORT, True),
        (f"Solve this in at most 50 words.\n\n{SHORT}\n\nPut the answer in \\boxed{{}}.", SHORT, True),
        (f"You are a careful tutor. Problem: {SHORT} Be brief!", SHORT, True),
        (f"<problem>{SHORT}</problem>", SHORT, True),
        (SHORT, f"Here is a puzzle for you. {SHORT} Be brief.", True),
        ("Compute 3 + 4 and put the answer in \\boxed{}.", "Compute 3 + 4", True),
        (LONG.replace("\\dfrac{3}{4}", "\\frac{3}{ 4 }") + "If it is m/n, give m + n.", LONG, True),
        (f"Please solve this for me {LONG}", LONG, True),
        ("What is 3 + 45?", SHORT, False),
        ("What is 3 - 4?", SHORT, False),
        ("What is 13 + 4?", SHORT, False),
        ("What is 3 + 4.5?", SHORT, False),
        ("What is 3 + 4!?", SHORT, False),
        ("What is 3 + 4 * 5?", "What is 3 + 4", False),
        ("What is 3:4?", "What is 3?", False),
        ("Find $x^{2+1}$.", "Find $x^2+1$.", False),
        ("Let 2x = 4. Find x.", "Find x.", False),
        (LONG.replace("120", "121"), LONG, False),
        (SHORT, "?", False),
    ],
)
def test_overlap(train, benchmark, found):
    problems = pl.DataFrame({"problem_id": ["other", "it"], "problem": ["What is 9 * 9?", train]})
    assert find_overlap(problems, ["What is 1 + 1?", benchmark]) == (["it"] if found else [])
