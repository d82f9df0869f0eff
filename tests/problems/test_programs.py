"""Rows that ask for a program: which column is the problem, and what reaches the tests' reader."""

import json

import polars as pl
import pytest

from sgpo_core.config.data import Source
from sgpo_core.errors import InputError
from sgpo_core.problems import Needs, load_problems
from sgpo_core.problems.cleaning.suites import suite_of
from sgpo_core.rewards.code.grader import _suite

IMPORTS = "import math\nfrom typing import *\n"
HELPERS = IMPORTS + "class ListNode:\n    pass\n"
TESTED = {"entry_point": "Solution().square", "test": "def check(candidate):\n    assert candidate(6) == 36\n"}
USES = "\n\nThe tests will use %s."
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
    asked = [text + USES % "`square`" * bool(tests) for text in texts]
    assert (found.problems["problem"].to_list(), found.columns["problem"]) == (asked, [name])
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
    assert read(save([row]), problem_column="prompt").problems["problem"][0].startswith(row["prompt"].strip())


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


@pytest.mark.parametrize(
    ("problem", "tests", "names"),
    [
        ("Add two numbers.", {"entry_point": "add_two", "test": "assert candidate(1, 2) == 3"}, "`add_two`"),
        ("Please add two numbers.", {"tests": "assert math.isclose(add(1, 2), Three().n)"}, "`Three`, `add`"),
        ("Write add(a, b).", {"tests": "assert add(1, 2) == 3"}, ""),
        ("Write add_two.", {"tests": {"fn_name": "add_two", "inputs": [[1, 2]], "outputs": [3]}}, ""),
    ],
)
def test_a_problem_names_what_its_tests_call(problem, tests, names, save):
    assert read(save([{"problem": problem} | tests])).problems["problem"][0] == problem + (names and USES % names)


@pytest.mark.parametrize(
    ("quote", "tests"),
    [
        (">>> f('a', 2)\n[1,2]", 'assert f("a",2) == [1, 2]'),
        ("f(1, 2) gives 3", {"fn_name": "f", "inputs": [[1, 2]], "outputs": [3]}),
        ("Input\n1 2\nOutput\n3", [{"input": "1 2\n", "output": "3\n"}]),
    ],
)
def test_problems_that_quote_all_their_tests_are_refused_until_a_column_is_named(quote, tests, save):
    file = save([{"prompt": f"Write f.\n{quote}", "tests": tests}])
    with pytest.raises(InputError, match=r"quote all their tests.*data\.problem_column"):
        read(file)
    assert len(read(file, problem_column="prompt").problems) == 1
    assert len(read(save([{"prompt": f"Write f.\n{quote.replace('2', '5')}", "tests": tests}])).problems) == 1


@pytest.mark.parametrize(("others", "results"), [([[[1], [2]]], [2]), ([[1, 2]], [[2]]), ([[1, 2], [[1], [2]]], None)])
def test_the_file_settles_whether_a_list_of_one_result_is_meant(others, results, save):
    tests = [{"fn_name": "f", "inputs": [[0], [1]], "outputs": outputs} for outputs in [[[2], [4]], *others * 10]]
    found = read(save([{"problem": f"Task {n}.", "input_output": own} for n, own in enumerate(tests)]))
    if results:
        assert _suite(found.problems["record"][0]).calls[0].results == results
    else:
        assert len(found.problems) == 10 and "`starter_code`" in found.dropped["reason"][0]
