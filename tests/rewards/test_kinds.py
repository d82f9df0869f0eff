"""Each kind of fault in both directions: another spelling of the value is paid, and a near miss is not."""

import re
from functools import cache
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sgpo_core.config.reward import VerifierSettings
from sgpo_core.rewards.grade import Attempt, Verdict
from sgpo_core.rewards.grader import Grader
from sgpo_core.rewards.verifier import Verifier

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=20)
one_of = st.sampled_from
# Three different numbers, of which none is next to another.
NUMBERS = st.lists(st.integers(2, 300), min_size=3, max_size=3, unique=True).map(lambda ns: [2 * n for n in ns])
LETTERS = st.permutations("mnstuxy")
OPTIONS = st.permutations("ABCD")


@pytest.fixture(scope="module")
def paid():
    graders = []

    @cache
    def grader(verifier, extract):
        found = Verifier.find(VerifierSettings(verifier=verifier, extract=extract, timeout_seconds=60))
        graders.append(Grader(found, workers=1))
        return graders[-1]

    def paid(gold, completion, problem="", verifier="math", extract="marked"):
        (grade,) = grader(verifier, extract).grade([Attempt(completion, str(gold), problem=problem)])
        assert grade.verdict not in (Verdict.TIMEOUT, Verdict.ERROR)
        return grade.verdict is Verdict.RIGHT

    yield paid
    for opened in graders:
        opened.close()


def box(answer):
    return f"So it is $\\boxed{{{answer}}}$."


def test_every_completion_gets_its_label(paid):
    misses = []
    for line in Path(__file__).with_name("completions.txt").read_text(encoding="utf-8").splitlines():
        if re.fullmatch(r"\[[a-z ]+\]", line):
            verifier, *modes = line[1:-1].split()
        elif line and not line.startswith("#"):
            gold, label, text = re.split(" (==|!=) ", line.replace("⏎", "\n"), maxsplit=1)
            completion, _, problem = text.partition(" ?? ")
            misses += [(m, line) for m in modes if paid(gold, completion, problem, verifier, m) != (label == "==")]
    assert misses == []


@seeded
@given(NUMBERS, LETTERS, one_of(["; ", r" \text{ or } ", r",\quad "]), st.booleans())
def test_assignments_against_tuples(paid, numbers, letters, joiner, backwards):
    (a, b, c), (x, y) = numbers, sorted(letters[:2])
    named = joiner.join([f"{x}={a}, {y}={b}", f"{x}={c}, {y}=-1"][:: -1 if backwards else 1])
    assert paid(f"({a}, {b}), ({c}, -1)", box(named))
    assert paid(named, box(f"({a}, {b}), ({c}, -1)"))
    assert not paid(f"({a}, -1), ({c}, {b})", box(named))
    assert not paid(named, box(f"({b}, {a}), (-1, {c})"))


@seeded
@given(st.integers(2, 6), one_of(["n", "m", "n+1", "2n"]), one_of(["binom", "dbinom"]))
def test_binomials_against_factorials(paid, k, n, binom):
    gold = rf"\frac{{({n})!}}{{{k}!({n}-{k})!}}"
    assert paid(gold, box(rf"\{binom}{{{n}}}{{{k}}}"))
    assert not paid(gold, box(rf"\{binom}{{{n}}}{{{k + 1}}}"))


@seeded
@given(
    NUMBERS,
    one_of(["答：一共有{}本书。", "答:她还剩{}页", "答：{1}天一共走了{0}米。", "答案是{}。", "答：每人分{}个。"]),
)
def test_chinese_markers(paid, numbers, sentence):
    a, b, c = numbers
    completion = f"先算出{c}。\n{sentence.format(a, b)}"
    assert [paid(gold, completion) for gold in (a, a + 1, b, c)] == [True, False, False, False]


@seeded
@given(OPTIONS, one_of(["{} = mc^2", "{}(x) = 2", "{}_2O", r"{} \cdot 3"]), one_of(["Answer: {}", "**ANSWER: ({})**"]))
def test_a_boxed_formula_is_no_choice(paid, options, formula, line):
    completion = f"{box(formula.format(options[0]))}\n{line.format(options[1])}"
    assert [paid(gold, completion, verifier="choice") for gold in options] == [False, True, False, False]


@seeded
@given(NUMBERS, one_of(["", " pens"]), one_of(["in all", "altogether", "the number of chairs", "and we are done"]))
def test_a_clause_after_a_comma(paid, numbers, unit, clause):
    a, b, _ = numbers
    assert paid(a, f"The answer is {a}{unit}, {clause}.")
    assert not paid(a + 1, f"The answer is {a}{unit}, {clause}.")
    assert not paid(a, f"The answer is {a}{unit}, or {b}, {clause}.")


@seeded
@given(NUMBERS, one_of(["|PQ|", r"\frac{AM}{MB}", r"\frac{dy}{dx}", r"S_{\triangle ABC}", "f'(2)", r"|\vec{a}|"]))
def test_compound_names(paid, numbers, name):
    a = numbers[0]
    assert paid(f"{name}={a}", box(a))
    assert paid(a, box(f"{name} = {a}"))
    assert not paid(a + 1, box(f"{name} = {a}"))
    assert not paid(f"|RS|={a}", box(f"{name} = {a}"))


@seeded
@given(NUMBERS, one_of([r"\text{ for all } x \in @", r"\quad \forall x \in @", r", x \in @"]), one_of("RZQN"))
def test_domain_clauses(paid, numbers, clause, kind):
    a, domain = numbers[0], rf"\mathbb{{{kind}}}"
    clause = clause.replace("@", domain)
    assert paid(f"f(x)={a}x", box(f"f(x) = {a}x {clause}"))
    assert not paid(f"f(x)={a + 1}x {clause}", box(f"f(x) = {a}x {clause}"))
    assert not paid(domain, box(f"f(x) = {a}x {clause}"))


@seeded
@given(NUMBERS, one_of(["**Final answer: {}**", "<answer>{}</answer>", "#### {}", "So the answer is {}."]))
def test_a_final_answer_after_a_box(paid, numbers, marked):
    a, b, _ = numbers
    completion = f"{box(a)} That is only the width.\n{marked.format(b)}"
    assert (paid(b, completion), paid(a, completion)) == (True, False)
    assert (paid(b, completion, extract="boxed"), paid(a, completion, extract="boxed")) == (False, True)


@seeded
@given(NUMBERS, one_of([" ", "\n"]), one_of(["<answer>{}</answer>", "Answer: {}"]))
def test_a_block_of_working_ends_in_its_answer(paid, numbers, gap, block):
    a, b, c = numbers
    completion = block.format(gap.join([f"There are {a} shelves.", f"Each holds {b} jars.", f"So there are {c} jars."]))
    assert [paid(gold, completion) for gold in numbers] == [False, False, True]


@seeded
@given(NUMBERS, LETTERS, one_of(["{a}{x}+1", r"\frac{{{a}}}{{{x}}}", r"{x}^2-{a}", r"{a}\sin {x}"]))
def test_renamed_arguments(paid, numbers, letters, formula):
    a, (x, t, *_) = numbers[0], letters
    gold = f"f({x})={formula.format(a=a, x=x)}"
    assert paid(gold, box(f"f({t})={formula.format(a=a, x=t)}"))
    assert not paid(gold, box(f"f({t})={formula.format(a=a + 1, x=t)}"))
    assert not paid(gold, box(f"f({t})={formula.format(a=a, x=x)}"))


@seeded
@given(one_of(["sin", "cos", "tan", "ln"]), one_of(["3", "y", "e^{x}", r"\cos x"]), one_of([r"\cdot", r"\times"]))
def test_an_argument_ends_at_a_product_sign(paid, function, factor, times):
    gold = rf"\{function} x {times} {factor}"
    assert paid(gold, box(rf"({factor})\{function}(x)"))
    assert not paid(gold, box(rf"\{function}(x {times} {factor})"))


@seeded
@given(NUMBERS, OPTIONS, one_of(["{}. {}", "({}) {}", "{}: {}", "{}) {}"]), one_of(["{}", "x>{}", "3/{}"]))
def test_a_gold_with_its_option_text(paid, numbers, options, layout, text):
    gold = layout.format(options[0], text.format(numbers[0]))
    assert paid(gold, box(options[0]))
    assert paid(gold, box(text.format(numbers[0])))
    assert not paid(gold, box(options[1]))
    assert not paid(gold, box(text.format(numbers[1])))


@seeded
@given(NUMBERS, LETTERS, st.permutations([("<", ")"), (r"\le", "]")]), st.booleans())
def test_an_inequality_or_a_point(paid, numbers, letters, relations, backwards):
    (a, b, c), x, ((relation, end), (_, other_end)) = sorted(numbers), letters[0], relations
    gold = r" \text{ or } ".join([f"{x} {relation} {a}", f"{x} = {b}"][:: -1 if backwards else 1])
    assert paid(gold, box(rf"(-\infty, {a}{end} \cup \{{{b}\}}"))
    assert not paid(gold, box(rf"(-\infty, {a}{other_end} \cup \{{{b}\}}"))
    assert not paid(gold, box(rf"(-\infty, {a}{end} \cup \{{{c}\}}"))


@seeded
@given(NUMBERS, st.permutations(["Ana", "Minimum", "Total cost"]), one_of([r"\text{{{}: }} {}", r"\text{{{}}} = {}"]))
def test_labelled_parts(paid, numbers, labels, part):
    (a, b, c), completion = numbers, box(", ".join(map(part.format, labels, numbers)))
    assert paid(f"{a}, {b}, {c}", completion)
    assert not paid(f"{a}, {b}, {c + 1}", completion)
    assert not paid(c, completion)


@seeded
@given(NUMBERS, one_of(["It is within {} as asked.", "I used the {} format.", "Note: it is enclosed in ${}$."]))
def test_a_mention_of_a_box(paid, numbers, mention):
    a, mention = numbers[0], mention.format(r"\boxed{}")
    assert paid(a, f"{box(a)} {mention}")
    assert paid(a, f"{mention}\nAnswer: {a}")
    assert not paid(a + 1, f"{box(a)} {mention}")
    assert not paid(a, f"{box(a)} No. {box('')}")


MARKS = [
    ("<think>", "</think>"),
    ("<thinking>", "</thinking>"),
    ("[THINK]", "[/THINK]"),
    ("<|begin_of_thought|>", "<|end_of_thought|>"),
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
]


@seeded
@given(NUMBERS, one_of(MARKS), one_of([r"\boxed{{{}}}", "<answer>{}</answer>"]), one_of(["marked", "lenient"]))
def test_thinking_is_no_answer(paid, numbers, marks, guess, extract):
    a, b, _ = numbers
    thinking = f"{marks[0]}Perhaps {guess.format(a)}, but let me see"
    assert [paid(gold, f"{thinking}{marks[1]}Answer: {b}", extract=extract) for gold in (a, b)] == [False, True]
    assert not paid(a, thinking + marks[1], extract=extract)
    assert not paid(a, thinking, extract=extract)


@seeded
@given(NUMBERS, one_of(["What is {} + {}?", "Compute ${}+{}$.", "Add {} and {}."]), one_of([box, "Answer: {}".format]))
def test_the_sum_that_was_asked_is_no_answer(paid, numbers, question, answer):
    a, b, _ = numbers
    problem = question.format(a, b)
    assert not paid(a + b, answer(f"{b} + {a}"), problem)
    assert paid(a + b, answer(f"{a} + {b} = {a + b}"), problem)
    assert paid(a + b, answer(f"{a} + {b}"), "How many sheep are in the two fields?")


@seeded
@given(NUMBERS, one_of([str, str.lower, "Question: {}\nLet me think.".format]))
def test_lenient_does_not_pay_a_copy_of_the_question(paid, numbers, copy):
    a = numbers[0]
    problem = f"Ann has {2 * a} pens and gives away {a}. How many are left?"
    assert not paid(a, copy(problem), problem, extract="lenient")
    assert paid(a, f"{copy(problem)} She keeps {a}.", problem, extract="lenient")
