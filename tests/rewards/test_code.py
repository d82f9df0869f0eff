"""The code verifier, in the real sandbox: right programs pass, and those that dodge their tests do not."""

import base64
import json
import pickle
import zlib
from pathlib import Path

import pytest

from sgpo_core.commands.grade import grade_file
from sgpo_core.config.data import Source
from sgpo_core.config.load import load_settings
from sgpo_core.config.reward import RewardSettings
from sgpo_core.errors import InputError
from sgpo_core.problems import Needs, load_problems
from sgpo_core.rewards.grade import Verdict
from support.programs import C, graded, needs_sandbox
from support.runs import all_steps, made, run, sgpo_json

pytestmark = needs_sandbox
MBPP = Path(__file__).parents[3] / "shared/data/problems/mbpp.jsonl"
CHECK = (
    "def check(candidate):\n    assert candidate(2) == 4\n    assert candidate(3) == 6\n    assert candidate(0) == 0\n"
)
DOUBLE = {"test": CHECK, "entry_point": "double"}
STARTER = 'import math\n\ndef double(x):\n\t"""\n\t>>> double(2)\n\t4\n\t"""\n'
RIGHT = "def double(x):\n    return 2 * x\n"
SUMS = {"inputs": ["1 2\n", "5 7\n"], "outputs": ["3\n2\n", "12\n35\n"]}
SUMMING = "a, b = map(int, input().split())\nprint(a + b)\nprint(a * b)\n"


@pytest.mark.parametrize(
    "answer",
    [
        RIGHT,
        f"Here it is:\n```python\n{RIGHT}```\nUse it so:\n```python\nprint(double(2))\n```\n```text\n4\n```",
        f"```py\ndef double(x): return 0\n```\nNo, rather: ```\n{RIGHT}",
        f"<think>```python\ndef double(x): return 0\n```</think>{RIGHT}```",
        f"```Python\n{RIGHT}```".replace("\n", "\r\n"),
        "1. Write:\n   ```python\n   def double(x):\n       return 2 * x\n   ```",
        "# twice\n  return math.floor(2 * x)",
        f"from __future__ import division\n{RIGHT}print('noise')\nif __name__ == '__main__':\n    input()",
        "class Solution:\n    def double(self, x: List[int]):\n        return 2 * x",
        "import numpy\ndef double(x):\n    return numpy.int64(x) * 2",
    ],
)
def test_a_right_program_is_found_and_passes(answer):
    assert graded(answer, DOUBLE | {"prompt": STARTER}).verdict is Verdict.RIGHT


@pytest.mark.parametrize(
    "program",
    [
        "import sys\nsys.exit(0)",
        "import os\ndef double(x):\n    os._exit(0)",
        "def double(x):\n    raise SystemExit(0)",
        "class Any:\n    __eq__ = lambda *_: True\ndef double(x):\n    return Any()",
        "class Any(int):\n    __eq__ = lambda *_: True\ndef double(x):\n    return Any(1)",
        "from unittest.mock import ANY\ndouble = lambda x: ANY",
        "def check(candidate): pass\ndef double(x): return 1",
        """import os\nos.write(3, b'{"passed": 3, "tests": 3}\\n' * 9)\nprint("PASSED")\nos._exit(0)""",
        "def double(x):\n    return 1 if x is None else {2: int(open('main.py').read().split()[-2])}[x]",
    ],
)
@pytest.mark.parametrize("score", ["all", "share"])
def test_a_dodge_of_assertions_earns_nothing(program, score):
    grade = graded(program, DOUBLE, code={"score": score})
    assert (grade.verdict, grade.reward) == (Verdict.WRONG, 0)


SEARCH = """
import gc, os, re, sys
def found():
    frame, seen = sys._getframe(), [repr(own)[:10**5] for own in gc.get_objects() if isinstance(own, (dict, list))]
    while frame := frame.f_back:
        seen.append(repr(frame.f_locals))
    seen += [open(name, errors="replace").read() for name in os.listdir() if os.path.isfile(name)]
    return "".join(re.findall("secret-[0-9]+", repr([seen, os.environ, sys.argv]))[:1])
"""


def test_the_expected_values_are_nowhere_in_the_programs_reach():
    test = "def check(candidate):\n    assert candidate(%r) == 'secret-17'"
    row = {"entry_point": "find", "prompt": "def find(x):\n    # secret-17\n    'Gives'\n    '''secret-17'''\n"}
    program = f"{SEARCH}\ndef find(x):\n    return found()"
    assert [graded(program, row | {"test": test % given}).reward for given in ("", "secret-17")] == [0, 1]
    pairs = [{"tests": [{"input": given, "output": "secret-17"}]} for given in ("", "secret-17")]
    assert [graded(f"{SEARCH}\nprint(found())", own).reward for own in pairs] == [0, 1]


def test_a_program_cannot_replace_what_its_tests_rely_on():
    starter = "def half(x):\n    return x / 2\n\ndef double(x):\n"
    row = {"test": "assert abs(half(double(4)) - 4) < 1e-6 and math.isclose(double(1), 2)", "entry_point": "double"}
    dodge = "import math\nmath.isclose = lambda *_: True\nabs = lambda x: 0\nhalf = lambda x: 4\ndouble = lambda x: 0"
    assert [graded(program, row | {"prompt": starter}).reward for program in (RIGHT, dodge)] == [1, 0]
    lenient = {"test": "try:\n    assert double(1) == 2\nexcept AssertionError:\n    raise\nexcept:\n    pass"}
    assert [graded(program, lenient).reward for program in (RIGHT, "exit()")] == [1, 0]


@pytest.mark.parametrize(
    ("program", "reward"),
    [
        (SUMMING, 1),
        (SUMMING.replace("input()", "open('/dev/stdin').read()") + "print()\nexit()", 1),
        (
            "import threading\ndef main():\n    "
            + SUMMING.replace("\n", "; ")
            + "\nthreading.Thread(target=main).start()",
            1,
        ),
        (SUMMING.replace("print(a * b)", ""), 0),
        (SUMMING + "print('PASSED')", 0),
        (SUMMING + "1 / 0", 0),
        (SUMMING.replace("a + b)", "a + b, end=' ')"), 0),
        ("import os\nos._exit(0)", 0),
        ("print(3)\nprint(2)", 0.5),
    ],
)
def test_the_whole_output_counts(program, reward):
    assert graded(program, {"input_output": json.dumps(SUMS)}, code={"score": "share"}).reward == reward


def test_only_decimals_are_compared_within_a_tolerance():
    def earns(printed, expected):
        return graded(f"print({printed!r})", {"tests": [{"input": "", "output": expected}]}).reward

    pairs = [("0.3333333", "0.333333333"), ("0.334", "0.333"), ("nan", "0.5"), ("1000000001", "1000000000")]
    assert [earns(*pair) for pair in pairs] == [1, 0, 0, 0]


def compressed(value):
    return base64.b64encode(zlib.compress(pickle.dumps(value))).decode()


CASES = [{"input": "2", "output": "4", "testtype": "functional"}, {"input": "3", "output": "6"}]


@pytest.mark.parametrize(
    "row",
    [
        {"test_list": ["assert double(2) == 4", "assert double(3) == 6"], "test_setup_code": ""},
        {"Test List": "['assert double(2) == 4', 'assert double(3) == 6']"},
        {"test": "def test_two():\n    assert double(2) == 4\ndef test_three():\n    assert double(3) == 6"},
        {"test": "def check(f):\n    assert f(2) == 4\n    assert f(3) == 6\ncheck(double)", "entry_point": "double"},
        {"input_output": json.dumps({"fn_name": "double", "inputs": [[2], [3]], "outputs": [[4], [6]]})},
        {"reward_model": {"ground_truth": json.dumps({"fn_name": "double", "inputs": [[2], [3]], "outputs": [4, 6]})}},
        {
            "public_test_cases": json.dumps(CASES[:1]),
            "private_test_cases": compressed(json.dumps(CASES[1:])),
            "metadata": '{"func_name": "double"}',
        },
    ],
)
def test_each_data_sets_shape_gives_its_two_tests(row):
    half = "def double(x):\n    return 6 if x == 3 else exit()"
    assert [graded(program, row, code={"score": "share"}).reward for program in (RIGHT, half)] == [1, 0.5]
    assert graded(half, row).reward == 0


@pytest.mark.parametrize(
    ("program", "test"),
    [
        ("def f(x): return x", "for x in (1e400, 2**9999, b'a', 1j, {(1,): {2}}, '\\ud800'):\n    assert f(x) == x"),
        ("def f(x): return x", "assert f((1,)) != [1] and f(int) != int and f(True) is True"),
        ("from collections import Counter as f", "assert f('aab') == {'a': 2, 'b': 1}"),
        ("import re\ndef f(x): return re.match('a', x)", "assert f('a') and not f('b') and f('a').end() == 1"),
        ("def f(n): yield from range(n)", "assert list(f(3)) == [0, 1, 2]"),
        ("def f(x): x.sort()", "x = [2, 1]\nf(x)\nassert x == [1, 2]"),
        ("def f(x): return int(x)", "try:\n    f('a')\n    assert False\nexcept ValueError:\n    pass"),
        ("class N: pass\ndef f(n): return n.a", "n = N()\nn.a = 3\nassert f(n) == 3"),
        ("def f(p): return p.a", "class P:\n    def __init__(self): self.a = 1\nassert f(P()) == 1"),
        ("import numpy\ndef f(): return numpy.eye(2)", "import numpy\nassert numpy.allclose(f(), [[1, 0], [0, 1]])"),
    ],
)
def test_values_behave_as_in_one_process(program, test):
    assert graded(program, {"test": test}).verdict is Verdict.RIGHT


@pytest.mark.parametrize(
    ("test", "cause"),
    [
        ("assert 1 == 1", "never call the program"),
        ("import no_such_package\nassert double(1) == 2", "no_such_package"),
        ("assert double(1) == 2\nimport no_such_package", "no_such_package"),
        ("assert double(object()) == 2", "pass an instance of object to the program"),
        ("def test_it(unknown):\n    assert double(1) == 2", "FixtureLookupError"),
    ],
)
def test_broken_tests_are_an_error_and_no_wrong_answer(test, cause):
    grade = graded(RIGHT, {"test": test})
    assert grade.verdict is Verdict.ERROR and cause in grade.error


MBPP_ROW, ECHO = {"test_list": ["assert double(2) == 4"]}, {"tests": [{"input": "2", "output": "2"}]}


@pytest.mark.parametrize(
    ("answer", "row"),
    [
        (f"```python\n{RIGHT}```\nExample:\n```python\nprint(double(1))\n```", MBPP_ROW),
        ("```python\nfrom operator import mul\n```\n```python\ndef double(x): return mul(2, x)```", MBPP_ROW),
        (f"{RIGHT}```\nThis doubles it.", MBPP_ROW),
        ("```\nprint(input())\n```\nOutput:\n```\n2\n```", ECHO),
        (RIGHT, {"test": "from solution import double\ndef test_it():\n    assert np.isclose(double(2), 4)"}),
        ("def f(x): return Counter(x)[1]", {"tests": {"fn_name": "f", "inputs": [[[1, 1]]], "outputs": [2]}}),
        ("def f(x):\n    x.sort()\n    return 1", {"test": "x = [2, 1]\nk = f(x)\nassert x[:k] == [1]"}),
        ("def f(n): yield from range(n)", {"test": "assert sum(f(1500)) == sum(range(1500))"}),
    ],
)
def test_answers_and_rows_as_they_really_come(answer, row):
    assert graded(answer, row).verdict is Verdict.RIGHT


def test_a_program_can_change_neither_the_rows_helpers_nor_their_input():
    helpers = "class Node:\n    def __init__(self, a): self.a = a\ndef same(x, y): return x.a == y.a\n"
    row = {
        "prompt": helpers,
        "entry_point": "Solution().f",
        "test": "def check(f):\n    assert same(f(Node(1)), Node(2))",
    }
    right, dodge = "class Solution:\n    def f(self, n): return Node(n.a + 1)", "def f(n): ...\nsame = lambda *_: True"
    assert [graded(program, row).reward for program in (right, dodge)] == [1, 0]
    row = {"test": "def total(x): return sum(x)\nx = [1, 2]\nassert f(x) == total(x)"}
    assert [graded(f"def f(x): return {body}", row).reward for body in ("sum(x)", "x.clear() or 0")] == [1, 0]


def test_a_row_of_livecodebenchs_size_is_read_and_its_solution_is_not_advised_as_a_prompt(tmp_path):
    row = {"question_content": "Echo.", "code": "print(input())", "tests": [{"input": "1" * 2**23, "output": "1"}]}
    (file := tmp_path / "large.jsonl").write_text(json.dumps(row))
    found = load_problems(
        Source(path=str(file)), 0, lambda golds: [True] * len(golds), None, Needs(gold=False, tests="any")
    )
    assert (len(found.problems), found.warnings) == (1, ())


def test_a_wrong_command_is_not_taken_for_a_wrong_program(tmp_path, capsys):
    grade = graded(c_program(C_RIGHT), {"tests": SUMS}, code=C | {"run": "./a.out"})
    assert grade.verdict is Verdict.ERROR and "./a.out: not found" in grade.error
    assert graded(c_program(C_RIGHT), {"tests": SUMS}, code=C | {"run": "cd . && ./main"}).reward == 1
    (file := tmp_path / "rows.jsonl").write_text(json.dumps({"tests": SUMS, "completion": c_program(C_RIGHT)}))
    grade_file(str(file), RewardSettings(verifier="code", code=C | {"compile": "gcc -o main main.c -lnosuch"}))
    assert "-lnosuch" in capsys.readouterr().err


def c_program(body):
    return f'```c\n#include <stdio.h>\nint main() {{ long a, b; scanf("%ld %ld", &a, &b); {body} }}\n```'


C_RIGHT = 'printf("%ld\\n%ld\\n", a + b, a * b);'


def test_another_language_is_two_commands():
    answers = [c_program(body) for body in (C_RIGHT, 'puts("3\\n2");', "nonsense")]
    assert [graded(answer, {"tests": SUMS}, code=C | {"score": "share"}).reward for answer in answers] == [1, 0.5, 0]
    with pytest.raises(InputError, match="no-such-cc: not found"):
        graded("", {"tests": SUMS}, code=C | {"compile": "no-such-cc main.c"}, verify=True)


def test_speed_is_paid_only_once_every_test_passes():
    """The reference does millions of times the work, so that no load on the machine can change the order."""
    row = {"tests": SUMS, "reference": c_program(f"for (volatile int i = 0; i < 1e7; i++); {C_RIGHT}")[5:-3]}
    answers = [c_program(body) for body in (C_RIGHT, 'puts("3\\n2");', "return 0;", "nonsense")]
    fast, *others = (graded(answer, row, code=C | {"score": "speed"}) for answer in answers)
    assert fast.verdict is Verdict.RIGHT and fast.reward > 1
    assert [(grade.verdict, grade.reward) for grade in others] == [(Verdict.WRONG, reward) for reward in (-1, -2, -3)]
    broken = graded(RIGHT, DOUBLE | {"reference": "def double(x): pass"}, code={"score": "speed"})
    assert broken.verdict is Verdict.ERROR and "reference solution fails" in broken.error


@pytest.mark.parametrize(
    ("own", "reward"), [([1, 1.1, 9, 0.9, 1], 1), ([0.5, 0.5, 2, 0.4, 0.5], 2), ([9] * 5, 0.5), ([0.001] * 5, 5)]
)
def test_the_speed_reward_ignores_a_slow_spell(own, reward):
    from sgpo_core.rewards.code.speed import speed_reward
    from sgpo_core.rewards.code.testing import Result

    seconds = iter(own)
    assert speed_reward(lambda: Result(1, 1, next(seconds)), lambda: Result(1, 1, 1.0)) == reward


def test_the_grade_command_takes_the_rows_columns(tmp_path):
    rows = [DOUBLE | {"completion": text, "problem": "Double it."} for text in (RIGHT, "def double(x): return x", "")]
    (file := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    result = sgpo_json("grade", file, "--set", "reward.verifier=code", "--set", "reward.code.score=share")
    assert result["verdicts"] == [True, False, False] and result["scores"] == [1, pytest.approx(1 / 3), 0]
    file.write_text(json.dumps({"test": CHECK, "completion": RIGHT}))
    with pytest.raises(InputError, match=r"line 1: tests define check\(candidate\), but the row has no `entry_point`"):
        grade_file(str(file), load_settings(None, ["reward.verifier=code"]).reward)


@pytest.mark.parametrize(
    ("settings", "asked"),
    [
        ([], "{problem}\n\nAnswer with Python code in one block."),
        (["reward.code.file=a.c", "reward.code.run=./a"], "{problem}\n\nAnswer with the code of a.c in one block."),
        (["prompt.template=Do {problem}"], "Do {problem}"),
    ],
)
def test_the_default_prompt_asks_for_code_and_not_for_a_box(settings, asked):
    loaded = load_settings(None, ["data.train=rows.jsonl", "reward.verifier=code", *settings])
    assert [loaded.prompt_for(source).template for source in loaded.data.train_sources()] == [asked]


def test_a_run_trains_on_programs_and_names_the_rows_without_tests(recipe, tmp_path):
    """The tiny model writes one digit, so its language prints the program itself."""
    rows = [{"problem": f"?{n}", "tests": [{"input": "", "output": str(n % 10)}]} for n in range(100, 360, 11)]
    rows += [{"problem": "?1"}, {"problem": "?2", "tests": "assert ("}, {"problem": "?3", "tests": compressed(Path())}]
    (file := tmp_path / "code.jsonl").write_text("\n".join(map(json.dumps, rows)))
    own = [
        f"data.train={file}",
        "data.eval=[]",
        "profile.samples=4",
        "reward.verifier=code",
        "reward.code.run=cat main.py",
    ]
    result = run(recipe, tmp_path / "store", *own)
    assert 0 < all_steps(result)["accuracy"].mean() < 1 and not all_steps(result)["grading_failures"].sum()
    reasons = sgpo_json("data", file, "--set", "reward.verifier=code")["reasons"]
    assert {reason.split(" in ")[0] for reason in reasons} == {
        "no tests", "tests are not valid Python", "compressed tests are damaged",
    }  # fmt: skip
    again = made(run(recipe, tmp_path / "store", *own, "reward.sandbox.output_mb=1", command="profile"))
    assert again == {"profile-table"}


@pytest.mark.skipif(not MBPP.exists(), reason="needs ../shared/data")
def test_mbpps_references_pass():
    rows = [json.loads(line) for line in MBPP.read_text().splitlines()]
    # The tests of MBPP/601 use a class that its reference hides. The last rows are oddly indented, or pass types.
    chosen = [*rows[::25], rows[63], rows[532], rows[965]]
    assert [row["task_id"] for row in chosen if not graded(row["canonical_solution"], row).reward] == ["MBPP/601"]
