"""Rows that ask for a program: which column is the problem, and what reaches the tests' reader."""

import json

import polars as pl
import pytest

from sgpo_core.config.data import Source
from sgpo_core.errors import InputError
from sgpo_core.problems import Needs, load_problems
from sgpo_core.problems.cleaning.suites import suite_of

IMPORTS = "import math\nfrom typing import *\n"
HELPERS = IMPORTS + "class ListNode:\n    pass\n"
TESTED = {"entry_point": "Solution().square", "test": "def check(candidate):\n    assert candidate(6) == 36\n"}
STARTER = "class Solution:\n    def square(self, n):"


def read(file, tests="any", **options):
    needs = Needs(gold=False, whole_rows=True, tests=tests)
    return load_problems(Source(path=file, **options), 0, lambda golds: [True] * len(golds), None, needs)


@pytest.mark.parametrize("tests", ["any", None])
@pytest.mark.parametrize("prompt", [IMPORTS, HELPERS])
@pytest.mark.parametrize("name", ["query", "problem_description", "question"])
def test_a_prompt_that_only_sets_up_is_not_the_problem(name, prompt, tests, save):
    texts = ["Square n.", "Multiply n by itself."]
    found = read(save([{"prompt": prompt, name: text} | TESTED for text in texts]), tests)
    assert (found.problems["problem"].to_list(), found.columns["problem"]) == (texts, [name])
    assert suite_of(json.loads(found.problems["record"][0])["columns"]).helpers == prompt


@pytest.mark.parametrize("prompt", [f"{IMPORTS}def square(n):\n    'Squares n.'", f"{IMPORTS}def square(n):\n    pass"])
def test_a_prompt_with_the_entry_point_is_the_problem(prompt, save):
    assert read(save([{"prompt": prompt, "query": "Square n."} | TESTED])).problems["problem"][0] == prompt


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": IMPORTS, "what": "Square n."} | TESTED,
        {"prompt": HELPERS, "query": "Square n.", "test": "assert square(6) == 36"},
        {"prompt": f"{IMPORTS}# Square n.", "query": "Square n."} | TESTED,
    ],
)
def test_python_that_may_set_no_task_is_refused_until_a_column_is_named(row, save):
    with pytest.raises(InputError, match=r"row 1: 'prompt' is Python.*data\.problem_column"):
        read(save([row]))
    assert read(save([row]), problem_column="prompt").problems["problem"][0] == row["prompt"].strip()


def test_starter_code_is_added_where_only_it_names_the_function(save):
    texts = ["Multiply n by itself.", "Write Solution.square."]
    found = read(save([{"question_content": text, "starter_code": STARTER} | TESTED for text in texts]))
    assert found.problems["problem"].to_list() == [f"{texts[0]}\n\n```python\n{STARTER}\n```", texts[1]]


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_nested_tests_may_be_named(suffix, save):
    nested = [{"checks": {"inputs": inputs, "outputs": ["8\n"][: len(inputs)]}} for inputs in ([], ["4\n"])]
    file = save([{"problem": "Read n and print 2n.", "grading": each} for each in nested])
    if suffix == "parquet":
        pl.read_ndjson(file).write_parquet(file := file.with_suffix(".parquet"))
    found = read(file, answer_column="grading.checks")
    columns = json.loads(found.problems["record"].item())["columns"]
    assert (columns["grading"], suite_of(columns).streams, found.warnings) == (nested[1], (("4\n", "8\n"),), ())
