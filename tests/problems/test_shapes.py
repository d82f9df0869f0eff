"""Columns, golds and options in the shapes that public sets use."""

import json

import pytest

from sgpo_core.errors import InputError

Q = "What is 6 * 7?"
USER = [{"role": "user", "content": Q}]
SHAPES = {
    "any case": {"Problem": Q, "Final Answer": 42, "Solution": "It is \\boxed{41}."},
    "input and target": {"input": Q, "target": 42.0},
    "two columns": {"Body": "What is", "Question": "6 * 7?", "Answer": 42},
    "alpaca": {"instruction": "What is", "input": "6 * 7?", "output": "So the answer is 42."},
    "alpaca without input": {"instruction": Q, "input": "", "output": "42"},
    "verl": {"prompt": USER, "reward_model": {"ground_truth": "42"}, "extra_info": {"answer": "x"}},
    "verl through csv": {"prompt": str(USER), "reward_model": "{'ground_truth': '42', 'style': 'rule'}"},
    "flattened": {"prompt": json.dumps(USER), "reward_model.ground_truth": '["42"]'},
    "chat with its reply": {"messages": [*USER, {"role": "assistant", "content": "It is $\\boxed{42}$."}]},
    "sharegpt": {"conversations": [{"from": "human", "value": Q}, {"from": "gpt", "value": "#### 42"}]},
    "content parts": {"prompt": [{"role": "user", "content": [{"type": "text", "text": Q}]}], "answer": [42]},
    "rivals that agree": {"problem": Q, "question": Q + " ", "answer": "42", "target": 42.0},
    "a prompt made from the problem": {"problem": Q, "prompt": f"Question: {Q}\nAnswer:", "answer": 42},
    "working beside the result": {"question": Q, "answer": "Add six to itself seven times.", "final_answer": "42"},
    "parameters are not options": {"question": Q, "a": 6, "b": 7, "c": 0, "answer": 42},
    "mawps": {"sQuestion": Q, "lSolutions": [42.0]},
}


@pytest.mark.parametrize("shape", SHAPES)
def test_common_shapes_need_no_settings(shape, save, pairs):
    assert pairs(save([SHAPES[shape]])) == [(Q, "42")]


@pytest.mark.parametrize(
    ("cell", "gold"),
    [
        ("3 + 4 = <<3+4=7>>7\n#### 1,234,000", "1234000"),
        ("#### Step 1\nSo $\\boxed{\\frac{1}{2}}$.", "\\frac{1}{2}"),
        ("First \\boxed{1}, but in the end \\boxed{\\{2\\}}", "\\{2\\}"),
        ("The roots are $\\boxed{1}$ and $\\boxed{-2}$.", "1, -2"),
        ("so $\\boxed 9$.", "9"),
        ("\frac{1}{2}", "\\frac{1}{2}"),
        (["$x^2$"], "x^2"),
        ([1, 2.5], "1, 2.5"),
        ([[1, 2], [3, 4]], "(1, 2), (3, 4)"),
        (["7", "7.0"], "7"),
        ("['1' '2']", "1, 2"),
        ("[1, 2]", "[1, 2]"),
        ("$1$ or $2$", "$1$ or $2$"),
        ("025", "025"),
        (0, "0"),
        (False, "False"),
        ("51.0", "51"),
        ("−７", "-7"),
        ("12\xa0345,75", "12345.75"),
        ("5E-01", "0.5"),
        ("2e+1", "2e+1"),
        ("9 (apples)", "9"),
    ],
)
def test_golds(cell, gold, save, pairs):
    assert pairs(save([{"problem": Q, "answer": cell}])) == [(Q, gold)]


LETTERED = f"{Q}\n\nA. 2\nB. 42\nC. 1"
TEXTS = ["2", "42", "1"]
CHOICES = {
    "sciknoweval": {
        "prompt": {"default": "Given a question and four options, select the right answer."},
        "choices": {"text": TEXTS, "label": ["A", "B", "C"]},
        "answerKey": "B",
        "answer": "",
    },
    "arc with numbers for labels": {"choices": {"text": TEXTS, "label": ["1", "2", "3"]}, "answerKey": "2"},
    "arc's own files": {
        "question": {"stem": Q, "choices": [{"text": t, "label": k} for k, t in zip("ABC", TEXTS, strict=True)]},
        "answerKey": "B",
    },
    "mmlu": {"choices": TEXTS, "answer": 1},
    "by text": {"options": TEXTS, "answer": "42"},
    "aqua": {"options": ["A)2", "B)42", "C)1"], "correct": "B"},
    "mathqa": {"options": "a ) 2 , b ) 42 , c ) 1", "correct": "b"},
    "one string": {"options": "(A) 2 (B) 42 (C) 1", "answer": "(B) 42"},
    "a column each": {"A": 2, "B": 42, "C": 1, "D": None, "answer": "(b)"},
    "listed already": {"question": LETTERED, "choices": TEXTS, "answer": "B"},
}


@pytest.mark.parametrize("shape", CHOICES)
def test_options_are_lettered_and_the_gold_is_a_letter(shape, save, pairs):
    assert pairs(save([{"question": Q} | CHOICES[shape]])) == [(LETTERED, "B")]


def test_the_right_answer_is_shuffled_among_distractors(save, pairs):
    wrong = {"Incorrect Answer 1": "B", "Incorrect Answer 2": "C"}
    found = pairs(save([{"Question": f"Vitamin {index}?", "Correct Answer": "A"} | wrong for index in range(20)]))
    assert all(f"\n{letter}. A" in problem for problem, letter in found)
    assert {letter for _, letter in found} == {"A", "B", "C"}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"problem": Q, "question": "Why?", "answer": 1}, "'problem'.*'question'.*compete.*data.problem_column"),
        ({"problem": f"Let a = 1. {Q}", "question": Q, "answer": 1}, "'problem'.*'question'.*compete"),
        ({"problem": Q, "answer": 1, "target": 2}, "line 1.*'answer'.*'target'.*compete.*data.answer_column"),
        ({"frage": Q, "answer": 1}, "no column looks like the problem.*'frage', 'answer'"),
        ({"problem": Q}, "no column looks like the answer"),
        ({"problem": Q, "choices": ["x", "y"], "answer": 2}, "positions count from 0"),
        ({"problem": Q, "solution": "We leave this to the reader."}, "no final answer in the solution: 1"),
        ({"problem": Q, "answer": "1.23457E+17"}, "lost digits"),
        ({"problem": Q, "answer": list(range(5000))}, "gold too long"),
    ],
)
def test_no_guessing(row, message, save, load):
    with pytest.raises(InputError, match=message):
        load(save([row, row]))


def test_settings_name_the_columns(save, pairs):
    file = save([{"problem": "no", "a": "What is", "B": "6 * 7?", "answer": 0, "meta": {"golds": [42, 1]}}])
    assert pairs(file, problem_column=["a", "b"], answer_column="meta.golds.0") == [(Q, "42")]
    with pytest.raises(InputError, match=r"no column 'gold'.*'problem', 'a'"):
        pairs(file, answer_column="gold")


def test_other_columns_are_kept_for_verifiers(save, load):
    found = load(save([{"id": 10**20, "problem": Q, "answer": 42, "tolerance": 0.5, "tags": {"a": [1]}}]))
    assert json.loads(found.problems["columns"][0]) == {"id": 10**20, "tolerance": 0.5, "tags": {"a": [1]}}
    assert found.columns == {"problem": ["problem"], "answer": ["answer"]}


@pytest.mark.parametrize(
    ("name", "count", "first_gold"),
    [
        ("gsm8k_test.jsonl", 1319, "18"),
        ("math500.jsonl", 500, "\\left( 3, \\frac{\\pi}{2} \\right)"),
        ("svamp.json", 1000, "51"),
        ("aime24.jsonl", 30, "204"),
    ],
)
def test_public_sets(name, count, first_gold, public_sets, load):
    found = load(public_sets / name)
    assert (found.read, found.problems.height, found.problems["answer"][0]) == (count, count, first_gold)


def test_boxed_solutions_give_math500_s_own_golds(public_sets, pairs):
    file = public_sets / "math500.jsonl"
    both = zip(pairs(file), pairs(file, answer_column="solution"), strict=True)
    assert [(given, boxed) for (_, given), (_, boxed) in both if given != boxed] == []
