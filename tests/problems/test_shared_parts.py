"""What a JSON document holds beside its list of rows."""

import json

import pytest

ROWS = [{"question": "How many?", "answer": 4}, {"question": "Twice that?", "answer": 8}]
PASSAGE = "Dot laid 4 eggs."
WHOLE = [(f"{PASSAGE} How many?", "4"), (f"{PASSAGE} Twice that?", "8")]


@pytest.mark.parametrize("name", ["passage", "Context", "table"])
def test_a_shared_passage_goes_before_each_question(name, save, load):
    found = load(save(json.dumps({name: PASSAGE, "questions": ROWS}), "a.json"))
    assert (found.problems.select("problem", "answer").rows(), found.warnings) == (WHOLE, ())


def test_a_row_s_own_passage_comes_first(save, pairs):
    rows = [ROWS[0] | {"passage": None}, ROWS[1] | {"passage": "Pip laid 4."}]
    file = save(json.dumps({"passage": PASSAGE, "questions": rows}), "a.json")
    assert pairs(file) == [WHOLE[0], ("Pip laid 4. Twice that?", "8")]


@pytest.mark.parametrize("name", ["setup", "text", "problem", "task_prefix"])
def test_another_shared_part_is_named_with_the_setting_that_uses_it(name, save, load):
    file = save(json.dumps({name: PASSAGE, "questions": ROWS}), "a.json")
    (warning,) = load(file).warnings
    assert f'data.problem_column=["{name}", "question"]' in warning
    mended = load(file, problem_column=[name, "question"])
    assert (mended.problems.select("problem", "answer").rows(), mended.warnings) == (WHOLE, ())


def test_facts_about_the_file_change_nothing(save, load):
    found = load(save(json.dumps({"version": "1.2", "name": "Hens 2", "data": ROWS}), "a.json"))
    assert found.problems.equals(load(save(json.dumps(ROWS), "b.json")).problems)
    assert found.warnings == ()
