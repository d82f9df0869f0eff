"""A gold keeps its value and its order, and copies of a problem merge only when they are the same."""

from itertools import permutations

import pytest

from sgpo_core.config.data import Source
from sgpo_core.config.reward import VerifierSettings
from sgpo_core.errors import InputError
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


@pytest.fixture(scope="module")
def load_checked():
    with Grader(Verifier.find(VerifierSettings()), workers=1) as grader:
        yield lambda file: load_problems(Source(path=file), 0, grader.accepts_golds, grader.equal_golds)


def test_a_solution_with_two_results_gives_no_gold(save, load_checked):
    differing = [("2", "-2"), ("x", "2x"), ("1.5", "11.5"), ("\\frac{1}{2}", "\\frac{1}{3}")]
    agreeing = [("0.5", "\\frac{1}{2}"), ("1,000", "1000"), ("2", "1, 2"), ("2", "2")]
    solutions = [f"First \\boxed{{{first}}}. Then \\boxed{{{last}}}" for first, last in differing + agreeing]
    solutions += ["So \\boxed{1}. No, the final answer is \\boxed{3}.", "\\boxed{1}, then \\boxed{3}\n#### 4"]
    found = load_checked(save([{"question": f"p{index}", "solution": own} for index, own in enumerate(solutions)]))
    assert found.problems["answer"].to_list() == [*(last for _, last in agreeing), "3", "4"]
    assert found.reasons == {"solution boxes several results, and marks none as final": 4}


def test_only_a_chat_s_last_reply_has_rival_boxes(save, load_checked):
    turns = [("user", "1 + 1?"), ("assistant", "\\boxed{2}"), ("user", "Doubled?"), ("assistant", "\\boxed{4}")]
    file = save([{"messages": [{"role": role, "content": text} for role, text in turns]}])
    assert load_checked(file).problems["answer"].to_list() == ["4"]


def test_what_may_be_an_accountant_s_negative_is_dropped(save, load):
    rows = [("Profit?", "(7)"), ("Loss?", "7-"), ("Which: (1) a or (2) b?", "(2)"), ("The charge of sulfate?", "2-")]
    found = load(save([{"question": question, "answer": gold} for question, gold in rows]))
    assert found.problems.select("problem", "answer").rows() == rows[2:]
    assert ["accountant" in reason for reason in found.dropped["reason"]] == [True, True]


@pytest.mark.parametrize("typed", [int, str])
@pytest.mark.parametrize(("other", "golds"), [(0, ["C", "A"]), (8, ["B", "B"])])
def test_the_column_tells_a_position_from_an_option_s_text(other, golds, typed, save, pairs):
    rows = [("a", [1, 2, 4], 2), ("b", [7, 8, 9], other)]
    file = save([{"question": text, "options": options, "answer": typed(gold)} for text, options, gold in rows])
    assert [gold for _, gold in pairs(file)] == golds


def test_a_gold_that_is_a_position_or_a_text_is_refused(save, load):
    with pytest.raises(InputError, match=r"line 2: .*B by its text, and C as a position"):
        load(save("question,A,B,C,answer\na,1,2,4,2\n", "a.csv"))


def test_the_verifier_says_which_golds_are_equal(save, load_checked):
    golds = {"a": ["\\sqrt{20}", "2\\sqrt{5}"], "b": ["$k=7$.", "k=7", "7"], "c": ["1/2", "0.5", "0.6"]}
    rows = [{"problem": problem, "answer": gold} for problem, own in golds.items() for gold in own]
    found = load_checked(save([*rows, {"problem": "d", "answer": {"target": 14, "numbers": [2, 7]}}]))
    assert (found.problems["answer"].to_list(), found.duplicates) == (["\\sqrt{20}", "$k=7$."], 4)
    assert [reason[:17] for reason in found.dropped["reason"]] == [*["conflicting golds"] * 2, "gold is an object"]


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


def test_the_order_of_copies_does_not_decide_a_conflict(save, load_checked):
    orders = [*permutations(["5", "5 cm", "5 km"]), *permutations(["1/2", "0.5", "\\frac{1}{2}"])]
    file = save([{"problem": f"p{index}", "answer": gold} for index, own in enumerate(orders) for gold in own])
    found = load_checked(file)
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
