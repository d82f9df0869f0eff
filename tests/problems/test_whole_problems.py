"""No part of a problem or of a gold is lost without a word."""

import json

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sgpo_core.errors import InputError
from sgpo_core.problems.cleaning.golds import gold_of

Q = "What is the mean?"
OPTIONS = ["Iron", "Wood", "Tin", "Wool"]
LETTERED = f"{Q}\n\nA. Iron\nB. Wood\nC. Tin\nD. Wool"
MATRIX = "\\begin{pmatrix}\n" + "\\frac{1}{11} & \\frac{2}{13} & \\frac{3}{17} \\\\\n" * 6 + "\\end{pmatrix}"
SYSTEM = "\\begin{aligned}\n" + "x &= \\frac{1}{2} t + 3 \\\\\n" * 9 + "\\end{aligned}"
POINTS = ",\n".join(f"(x_{index}, y_{index}) = ({index}, 1)" for index in range(12))


@pytest.mark.parametrize(
    ("columns", "before"),
    [
        ({"table_title": "Eggs", "table": "Dot | 4\nPip | 6"}, "Eggs\n\nDot | 4\nPip | 6\n\n"),
        ({"Table": [["Dot", 4], ["Pip", 6.5]]}, "Dot | 4\nPip | 6.5\n\n"),
        ({"table": {"header": ["Hen"], "rows": [["Dot", 4]]}}, "header: Hen\nrows: Dot | 4\n\n"),
        ({"pre_text": ["In May:"], "table": [["a", 1]], "post_text": ["All sold."]}, "In May: a | 1 All sold. "),
        ({"context": {"title": "Hens", "sentences": ["Dot laid 4."]}}, "title: Hens\nsentences: Dot laid 4.\n\n"),
        ({"context": [{"title": "Hens", "eggs": 4}]}, "{'title': 'Hens', 'eggs': 4} "),
        ({"paragraphs": ["Dot laid 4.", "Pip laid 6."]}, "Dot laid 4.\nPip laid 6.\n\n"),
        ({"article": "Dot laid 4."}, "Dot laid 4. "),
        ({"table": "algebra_1", "article": "news/17.html"}, ""),
    ],
)
def test_tables_and_passages_go_before_the_question(columns, before, save, load):
    found = load(save([{"question": Q, "answer": 5} | columns]))
    assert (found.problems["problem"][0], found.warnings) == (before + Q, ())


def test_a_program_s_input_and_output_stay_as_written(save, pairs):
    row = {"code": "def f(x):\n    return [*x]", "input": "{'a': 1}", "output": "['a']"}
    rows = [row, row | {"code": None}]
    assert pairs(save(rows)) == [("def f(x):\n    return [*x]\n\nInput: {'a': 1}\nWhat is the output?", "['a']")]
    assert pairs(save([{"input": Q, "code": "print(5)", "target": 5}])) == [(Q, "5")]


@pytest.mark.parametrize(
    ("columns", "name"),
    [
        ({"code": "print(2 + 3)"}, "code"),
        ({"Starter Code": "def f(x):"}, "Starter Code"),
        ({"func": "lambda x: x"}, "func"),
        ({"impl": "sorted(xs)[::-n]"}, "impl"),
        ({"premises": ["All hens lay."]}, "premises"),
        ({"extra_info": {"table": "a | 1", "index": 4}}, "extra_info.table"),
        ({"setup": "Dot laid 4 eggs and Pip laid 6."}, "setup"),
        ({"data": "Dot,4\nPip,6"}, "data"),
        ({"nums": [4, 6]}, "nums"),
        ({"figure": "A square of side 2."}, "figure"),
        ({"values": "4, 6"}, "values"),
        ({"question": "Solve for x.", "equation": "2x = 10"}, "equation"),
        ({"question": "How many of the 4 bases are in the strand?", "strand": "ACGTACGT"}, "strand"),
        ({"question_prefix": "Let a be one."}, "question_prefix"),
        ({"reference_text": "The red team won."}, "reference_text"),
    ],
)
def test_an_unused_part_is_named_with_the_setting_that_uses_it(columns, name, save, load):
    file = save([{"question": Q, "answer": 5} | columns])
    plain = load(file)
    (warning,) = plain.warnings
    assert f"column {name!r}" in warning
    mended = load(file, problem_column=json.loads(warning.partition("data.problem_column=")[2].removesuffix(".")))
    assert mended.warnings == ()
    assert mended.problems["problem"][0].removesuffix(plain.problems["problem"][0]).strip()


@pytest.mark.parametrize("question", ["What is the mean of the following readings?", "Add the readings below."])
def test_a_column_that_the_question_points_to_must_be_placed(question, save, load, pairs):
    file = save([{"question": question, "readings": "4, 6", "answer": 5}])
    with pytest.raises(InputError, match=r'data\.problem_column=\["readings", "question"\]'):
        load(file)
    assert pairs(file, problem_column=["question", "readings"]) == [(f"{question} 4, 6", "5")]
    assert pairs(file, problem_column="question") == [(question, "5")]
    inline = f"{question} 4 and 6"
    assert pairs(save([{"question": inline, "readings": "4, 6", "answer": 5}])) == [(inline, "5")]


def test_an_instruction_that_all_rows_share_is_not_the_problem(save, load):
    rows = [{"prompt": "Be brief.", "query": f"What is {n} - {n}?", "answer": 0} for n in (1, 2)]
    with pytest.raises(InputError, match=r"same 'prompt', while 'query' differs.*data\.problem_column"):
        load(save(rows))


def test_the_rest_of_a_nested_column_is_named(save, load):
    file = save([{"task": {"ask": Q, "table": "a | 1"}, "answer": 5}])
    assert ["'task.table'" in each for each in load(file, problem_column="task.ask").warnings] == [True]


def test_a_column_that_explains_conflicting_golds_is_named(save, load):
    rows = [{"id": f"p{gold}", "question": Q, "zahlen": f"{gold} and {gold}", "answer": gold} for gold in (1, 2)]
    with pytest.raises(InputError, match=r"conflicting golds: 2\)\. The column 'zahlen' looks like[^']*$"):
        load(save(rows))


def test_columns_about_a_problem_give_no_warning(save, load):
    about = {"code": "A12", "solution_code": "print(5)", "table_id": "t 1", "hint": None}
    about |= {"level": "Level 3", "ability": "MATH", "created_date": "1 May 2024"}
    about |= dict.fromkeys(("source", "explanation", "notes", "original_question"), "A few words of running text.")
    assert load(save([{"question": Q, "answer": 5, "image": "NONE", "context": ""} | about])).warnings == ()
    assert load(save([{"question": "Add 2 and 3.", "Equation": "( 2 + 3 )", "answer": 5}])).warnings == ()


def test_options_under_other_names(save, load, pairs):
    names = ["opa", "opb", "opc", "opd"]
    file = save([{"question": Q, "answer": 2} | dict(zip(names, OPTIONS, strict=True))])
    with pytest.raises(InputError, match=r"'opa'.*data\.choices_column"):
        load(file)
    assert pairs(file, choices_column=names) == [(LETTERED, "C")]


@pytest.mark.parametrize(
    "columns",
    [
        {"options": [{letter: text} for letter, text in zip("ABCD", OPTIONS, strict=True)]},
        {"options": [dict.fromkeys("ABCD") | {letter: text} for letter, text in zip("ABCD", OPTIONS, strict=True)]},
        {"options": [{"key": letter, "value": text} for letter, text in zip("ABCD", OPTIONS, strict=True)]},
        {"options": [[letter, text] for letter, text in zip("ABCD", OPTIONS, strict=True)]},
        {"choices": [{"text": text} for text in OPTIONS]},
        dict(zip("abcd", OPTIONS, strict=True)),
        *({"options": separator.join(OPTIONS)} for separator in ("|", "; ", ", ")),
        {"options": f"[{', '.join(OPTIONS)}]"},
    ],
)
def test_layouts_of_options(columns, save, pairs):
    assert pairs(save([{"question": Q, "answer": "C"} | columns])) == [(LETTERED, "C")]


@pytest.mark.parametrize(
    "gold",
    [["C", "A"], ["AC"], "AC", "A C", "a, c", "(A)(C)", "A and C", "A、C", [0, 2], [1, 0, 1, 0], ["Iron", "Tin"]],
)
def test_several_right_options(gold, save, pairs):
    assert pairs(save([{"question": Q, "options": OPTIONS, "answer": gold}])) == [(LETTERED, "AC")]


@pytest.mark.parametrize(("cell", "gold"), [("c", "C"), ("A, C", "AC"), ("Tin", "C")])
def test_options_in_small_letters_are_told_from_parameters(cell, gold, save, pairs):
    row = {"question": Q, "answer": cell} | dict(zip("abcd", OPTIONS, strict=True))
    sides = {"question": "Longest side?", "answer": 5, "a": 3, "b": 4, "c": 5}
    assert pairs(save([row, sides])) == [(LETTERED, gold), ("Longest side?", "5")]


@pytest.mark.parametrize("gold", ["bad", "AE", "AA", "A or C", ["A", "Gold"]])
def test_near_misses_are_not_options(gold, save, load):
    with pytest.raises(InputError, match="not one of the options"):
        load(save([{"question": Q, "options": OPTIONS, "answer": gold}]))


def test_an_option_s_own_text_comes_before_letters_and_placeholders(save, pairs):
    rows = [{"question": f"{gold}?", "options": ["AB", "AC", "proof"], "answer": gold} for gold in ("AC", "proof")]
    assert [gold for _, gold in pairs(save(rows))] == ["B", "C"]


@pytest.mark.parametrize(
    "columns",
    [{"Picture": "a b.png"}, {"image_1": {"path": "x.jpg"}}, {"images": ["7"]}, {"img_url": "https://a/b"}],
)
def test_a_row_that_needs_a_picture_is_dropped(columns, save, load):
    file = save([{"question": Q, "answer": 1} | columns, {"question": Q, "answer": 2} | dict.fromkeys(columns)])
    found = load(file)
    assert (found.problems["answer"].to_list(), found.reasons) == (["2"], {"problem needs a picture or a recording": 1})
    kept = load(save([{"question": Q, "answer": 1} | columns]), problem_column="question")
    assert "sees only text" in kept.warnings[0]


def test_a_picture_s_bytes_in_parquet(tmp_path, load):
    frame = pl.DataFrame({"question": ["a", "b"], "answer": [1, 2], "image": [{"bytes": b"\x89PNG"}, {"bytes": None}]})
    frame.write_parquet(tmp_path / "a.parquet")
    assert load(tmp_path / "a.parquet").problems["problem"].to_list() == ["b"]


@pytest.mark.parametrize(
    ("cell", "gold"),
    [
        ([3, 3], "[3, 3]"),
        (["3", "3"], "[3, 3]"),
        ([1, 2, 1.0], "[1, 2, 1]"),
        ([[0, 0], [0, 0]], "[(0, 0), (0, 0)]"),
        (["Paris", "Paris"], "Paris"),
        (["Paris", "Paris", "paris"], "Paris"),
        (["True", "True"], "[True, True]"),
        (["1,000", "2"], "1000, 2"),
        ({"answer": 5, "width": 3}, '{"answer": 5, "width": 3}'),
        ({"target": 5, "start": 2}, '{"target": 5, "start": 2}'),
        ({"answer": 5, "answer_type": "integer", "id": 7}, "5"),
        ("So $x = \\boxed{3}$ and $y = \\boxed{4}$.", "3, 4"),
        ({"value": 5, "unit": "m"}, '{"value": 5, "unit": "m"}'),
        ({"ground_truth": {"target": 14, "numbers": [2, 7]}}, '{"target": 14, "numbers": [2, 7]}'),
        ([{"name": "f", "arguments": {}}], '[{"name": "f", "arguments": {}}]'),
        ({"text": ["Paris"], "answer_start": [3]}, "Paris"),
        ({"value": "Paris", "aliases": ["Lutetia"]}, "Paris"),
        (MATRIX, MATRIX),
        (SYSTEM, SYSTEM),
        (POINTS, POINTS),
        (f"A = {MATRIX}", f"A = {MATRIX}"),
        ("\n".join(["1 2 3 4 5 6 7 8 9"] * 20), "\n".join(["1 2 3 4 5 6 7 8 9"] * 20)),
        ("none", "none"),
        ("Na", "Na"),
        ("Unknown", "Unknown"),
    ],
)
def test_golds_stay_whole(cell, gold, save, pairs):
    assert pairs(save([{"question": Q, "answer": cell}])) == [(Q, gold)]


@settings(derandomize=True)
@given(st.lists(st.integers(-3, 3), min_size=2, max_size=6))
def test_no_element_of_a_list_is_lost(items):
    assert json.loads(f"[{gold_of(items).strip('[]')}]") == items


def test_a_list_keeps_its_order_where_the_problem_asks_for_one(save, pairs):
    rows = [{"question": question, "answer": [2, 5]} for question in ("Sort them.", "Find the point.", "Roots?")]
    assert [gold for _, gold in pairs(save(rows))] == ["[2, 5]", "[2, 5]", "2, 5"]
    rows = [{"question": "Roots, smallest first?"}, {"question": "Roots?", "Answer_type": "list of integer"}]
    assert [gold for _, gold in pairs(save([row | {"answer": [2, 5]} for row in rows]))] == ["[2, 5]", "[2, 5]"]


def test_an_object_gold_comes_before_a_column_that_repeats_one_of_its_keys(save, pairs):
    gold = {"target": 14, "numbers": [2, 7]}
    row = {"prompt": "Make 14 of 2 and 7.", "reward_model": {"ground_truth": gold}, "target": 14}
    assert json.loads(pairs(save([row]))[0][1]) == gold


def test_nemo_gym_s_own_files(save, pairs):
    row = {"responses_create_params": {"input": [{"role": "user", "content": Q}]}, "options": OPTIONS}
    assert pairs(save([row | {"expected_answer": "B"}])) == [(LETTERED, "B")]


def test_rows_that_are_no_problems_say_why(save, load):
    rows = [{"question": text, "answer": 1} for text in (Q, "Total", [{"role": "pupil", "content": Q}])]
    assert load(save(rows)).reasons == {"a spreadsheet's row of totals": 1, "chat has no text from the user": 1}


@pytest.mark.parametrize(
    ("cell", "reason"),
    [
        *((each, "placeholder") for each in ("proof", "notfound", "Not found.", "???", "\\text{Proof}", "证明见解析")),
        *((each, "placeholder") for each in ("NA", "<no_answer>", "Not specified", "...")),
        ([1, None, 2], "empty part"),
        ([None, 2], "empty part"),
        ("3 + 4 = 7\n7 * 2 = 14\n" * 12, "no final answer"),
    ],
)
def test_what_is_no_gold(cell, reason, save, load):
    with pytest.raises(InputError, match=reason):
        load(save([{"question": Q, "answer": cell}]))


def test_a_label_stands_in_for_an_answer_only_where_it_is_safe(save, pairs):
    empty, filled = ({"question": f"{gold}?", "answer": gold, "label": "B"} for gold in (None, 7))
    assert pairs(save([empty])) == [("None?", "B")]
    assert pairs(save([empty, filled])) == [("7?", "7")]
    assert pairs(save([empty | {"question": Q, "options": OPTIONS}, filled])) == [(LETTERED, "B"), ("7?", "7")]


def test_rows_that_differ_only_in_their_label_are_not_repeats(save, load):
    rows = [{"question": Q, "options": OPTIONS, "answer": None, "label": label} for label in "AB"]
    with pytest.raises(InputError, match="conflicting golds: 2"):
        load(save(rows))
