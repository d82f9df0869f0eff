"""Where the answer is found, in each mode."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sgpo_core.rewards.choice import chosen_letters, gold_letters
from sgpo_core.rewards.math.compare import decide, normal_form
from sgpo_core.rewards.math.extract import final_answer

PIECES = r"\boxed{ { } \{ \} ( ) [ ] $ \text{ \frac ^ _ , . = < \pm \cup % ° or and 0 12 x m e - / Answer: #### A ²"
SOUP = st.lists(st.sampled_from([*PIECES.split(), " ", "\n", "the answer is "]) | st.text(max_size=2)).map("".join)
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=300)


def found(completion, mode="marked"):
    answer = final_answer(completion, mode)
    return answer and normal_form(answer)


@pytest.mark.parametrize(
    ("completion", "answer"),
    [
        (r"\boxed{3}, but wait, it is \boxed{4}", "4"),
        (r"So a = \boxed{3}, and therefore the sum is \boxed{4}", "4"),
        ("\\boxed{3}\nThat was off by one.\n\\boxed{4}", "4"),
        (r"$\boxed{\frac{1}{2}} = \boxed{0.5}$", "1/2"),
        (r"The least is $\boxed{3}$ and the greatest is $\boxed{4}$.", "3, 4"),
        (r"\boxed{3}. Or maybe \boxed{4}.", "3, 4"),
        ("\\[\\boxed{3}\\]\n\\[\\boxed{4}\\]", "3, 4"),
        ("1. \\boxed{3}\n2. \\boxed{4}", "3, 4"),
        (r"$\boxed 4$", "4"),
        (r"Answer: 3 \boxed{4", None),
        (r"<think>\boxed{3}</think>I give up.", None),
        ("**Final Answer:** 4", "4"),
        ("**Answer**: $4$.", "4"),
        ("### Final Answer\n\n$$\n4\n$$", "4"),
        ("<answer> 4 </answer>", "4"),
        ("答案是4。", "4"),
        ("#### Step 1\nWe have 4.", None),
        ("Plan A: 4 trips", None),
        ("The final answer is $4$. I hope it is correct.", "4"),
        ("The answer is 4 because 2 + 2 = 4.", "4"),
        ("The answer is 4!", "4"),
        ("Answer: She has 4 apples.", "4"),
        ("Answer: The sum of 1 and 3 is 4.", "4"),
        ("Answer: 4 m", "4"),
        ("Answer: 4\nSo the answer is consistent.", "4"),
        ("The answer is Maria.", "maria"),
        ("The answer is 3 or 4.", "3, 4"),
        ("The answer is 3. Or 4.", "3, 4"),
        ("Answer:\n- 3\n- 4", "3, 4"),
        ("It makes 4.", None),
    ],
)
def test_marked(completion, answer):
    assert found(completion) == answer


@pytest.mark.parametrize("statement", ["not 4", "less than 4", "either 3 or 4", "4 or more", "between 3 and 4"])
def test_a_doubt_is_not_the_number_in_it(statement):
    assert decide("4", final_answer(f"The answer is {statement}.", "lenient")) is not True


@pytest.mark.parametrize(
    ("completion", "answer"),
    [
        ("73 + 16 = 89", "89"),
        ("The answer is 89.", "89"),
        ("The answer is 73 + 16 = 89.", "89"),
        ("The answer is 73 + 16", "16"),
        ("16 - 73 = -57", "-57"),
        ("73-16", "16"),
        ("73 \\times 16=1,168.", "1168"),
        ("It costs $1,200.50 in all", "2401/2"),
        ("So we get $2\\sqrt{3}$ here", "2\\sqrt{3}"),
        ("It is 88, 89 or 90", "88, 89, 90"),
        ("No idea.", None),
    ],
)
def test_lenient(completion, answer):
    assert found(completion, "lenient") == answer


def test_boxed_takes_nothing_else():
    assert found("Answer: 4", "boxed") is None


@pytest.mark.parametrize(
    ("completion", "letters"),
    [
        (r"\boxed{\text{(B)}}", "B"),
        ("A: iron\nB: zinc\nThe answer is (b).", "B"),
        ("Answer: **C. Vitamin D**", "C"),
        ("The correct answer is option D, because A is too slow.", "D"),
        ("<answer>\nA\n</answer>", "A"),
        ("B", "B"),
        ("Answer: C and A", "AC"),
        ("Answer: A or C", "A or C"),
        ("Answer: (A) iron or (C) zinc", "A or C"),
        ("The answer is a catalyst.", None),
        ("Answer: I do not know", None),
    ],
)
def test_choice(completion, letters):
    assert chosen_letters(completion, "marked") == letters


def test_choice_golds():
    assert [gold_letters(gold) for gold in ("b", "(C)", "A, C", "A or C", "12")] == ["B", "C", "AC", None, None]


@seeded
@given(SOUP, SOUP, st.sampled_from(["boxed", "marked", "lenient"]))
def test_no_text_raises(completion, gold, mode):
    chosen_letters(completion, mode)
    decide(gold, final_answer(completion, mode) or completion)
    normal_form(completion)


@seeded
@given(SOUP, st.integers())
def test_the_last_box_wins_whatever_came_before(before, number):
    assert found(f"{before} That was wrong. So it is \\boxed{{{number}}}.") == str(number)


@pytest.mark.parametrize("piece", ["\\boxed{", "{", "Answer: ", "$", "1,", " ", "\n", "\\(", "9", "#"])
def test_a_completion_that_repeats_itself_for_ever_earns_nothing(piece):
    answer = final_answer(piece * 100_000, "lenient")
    assert answer is None or decide("7", answer) is not True
