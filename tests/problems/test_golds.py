"""A gold keeps its value and its order, and copies of a problem merge only when they are the same."""

from itertools import permutations

import pytest

from sgpo_core.config.data import Source
from sgpo_core.config.reward import VerifierSettings
from sgpo_core.problems import load_problems
from sgpo_core.problems.problem_set import problem_id
from sgpo_core.rewards.grader import Grader
from sgpo_core.rewards.verifier import Verifier

Q = "What is the mean?"


@pytest.mark.parametrize(
    ("cell", "gold"),
    [
        ("5 (million)", "5 million"),
        ("5 (in thousands)", "5 thousand"),
        ("2.5 (Billions of dollars)", "2.5 billion dollars"),
        *((each, each) for each in ("5 (dozen)", "3 (tenths)", "101 (in binary)", "5 (or more)", "5 (squared)")),
        *((f"5 ({unit})", "5") for unit in ("apples", "square feet", "meters squared", "miles", "oranges")),
    ],
)
def test_a_remark_goes_only_if_the_value_stays(cell, gold, save, pairs):
    assert pairs(save([{"question": Q, "answer": cell}])) == [(Q, gold)]


@pytest.mark.parametrize(
    ("first", "last", "noted"),
    [
        ("2", "-2", True),
        ("x", "2x", True),
        ("1.5", "11.5", True),
        ("\\frac{1}{2}", "\\frac{1}{3}", True),
        ("\\dfrac{1}{2}", "\\frac{1}{2}", False),
        ("1,000", "1000.", False),
        ("2", "1, 2", False),
    ],
)
def test_boxes_are_compared_whole(first, last, noted, save, load):
    found = load(save([{"question": Q, "solution": f"First \\boxed{{{first}}}. Then \\boxed{{{last}}}"}]))
    assert any("several results" in note for note in found.notes) == noted


@pytest.mark.parametrize("cell", [[3, 2], '["3", "2"]', {"ground_truth": [3, 2]}])
@pytest.mark.parametrize(
    ("question", "gold"),
    [
        ("Find the quotient and remainder of 17 by 5.", "(3, 2)"),
        ("What are the mean, median and mode?", "(3, 2)"),
        ("Solve for $x$ and $y$.", "(3, 2)"),
        ("How many hens and how many cows?", "(3, 2)"),
        ("Find the length of the box and its width.", "(3, 2)"),
        ("Sort them.", "[3, 2]"),
        ("Find the real and complex roots.", "3, 2"),
        ("Find the common roots of f and g.", "3, 2"),
    ],
)
def test_the_answers_to_several_things_keep_their_order(question, cell, gold, save, pairs):
    assert pairs(save([{"question": question, "answer": cell}])) == [(question, gold)]


@pytest.mark.parametrize("cell", ["-", "—", "$-$", "\\text{-}", "/", "___", "(blank)", "No answer given"])
def test_placeholders_are_dropped(cell, save, load):
    found = load(save([{"question": Q, "answer": cell}, {"question": "Is Tom tall?", "answer": "unknown"}]))
    assert found.reasons == {"gold is a placeholder, such as 'proof'": 1}
    assert found.problems["answer"].to_list() == ["unknown"]


@pytest.mark.parametrize(
    "question", ["Which operator makes 5 ? 2 = 3 true?", "Is it + or -?", "What is 'a-b'[1]: '-'?"]
)
def test_a_dash_may_be_the_answer(question, save, pairs):
    assert pairs(save([{"question": question, "answer": "-"}])) == [(question, "-")]


def test_the_order_of_copies_does_not_decide_a_conflict(save):
    orders = [*permutations(["5", "5 cm", "5 km"]), *permutations(["1/2", "0.5", "\\frac{1}{2}"])]
    file = save([{"problem": f"p{index}", "answer": gold} for index, own in enumerate(orders) for gold in own])
    with Grader(Verifier.find(VerifierSettings()), workers=1) as grader:
        found = load_problems(Source(path=file), 0, grader.accepts_golds, grader.equal_golds)
    assert found.problems["problem"].to_list() == [f"p{index}" for index in range(6, 12)]
    assert (found.reasons, found.duplicates) == ({"conflicting golds": 18}, 12)


@pytest.mark.parametrize("in_chat", [False, True])
@pytest.mark.parametrize(
    "texts",
    [
        *([f"len({quote}a{space}b{quote})" for space in (" ", "  ", "\t")] for quote in ("'", '"', "`")),
        [f'len("""a\n{space}b""")' for space in (" ", "  ")],
        ['f("a  b", "a b")', 'f("a b", "a  b")'],
        [f"def f(n):\n    for i in n:\n        x = i\n{indent}return x" for indent in (" " * 4, " " * 8)],
    ],
)
def test_spaces_count_in_code(texts, in_chat, save, load):
    after = [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": Q}]
    asked = [[{"role": "user", "content": text}, *after] if in_chat else text for text in texts]
    found = load(save([{"prompt": each, "answer": 1} for each in asked]))
    assert found.problems["problem_id"].n_unique() == len(texts)


@pytest.mark.parametrize(
    "texts",
    [
        ["Tom's hen and Ann's", "Tom's  hen and Ann's"],
        ["f'(x) + f'(2)", "f'(x)  + f'(2)"],
        ['len("a  b") + 1', 'len("a  b")  + 1'],
        ["if x:\n  y", "if x:\n    y"],
    ],
)
def test_other_spaces_change_no_id(texts, save, load):
    found = load(save([{"problem": text, "answer": 1} for text in texts]))
    assert found.problems["problem_id"].to_list() == [problem_id(texts[0])]
