"""The ways in which data sets write tests and outputs, and models write answers. Every label is model-labelled."""
# ruff: noqa: E501

import json
import tracemalloc
from pathlib import Path

import pytest

from sgpo_core.config.reward import VerifierSettings
from sgpo_core.problems.cleaning.suites import Suite, suite_of
from sgpo_core.problems.problem_set import Unusable
from sgpo_core.rewards.code.extract import program_in
from sgpo_core.rewards.code.inside.values import Side, Table
from sgpo_core.rewards.code.outputs import Comparison
from sgpo_core.rewards.grade import Verdict
from sgpo_core.rewards.grader import Grader
from sgpo_core.rewards.verifier import Verifier
from support.programs import attempt, graded, needs_sandbox

pytestmark = needs_sandbox
REPORTED = Path(__file__).parents[3] / "shared/data/reported"
DOUBLE, SQUARE = "def f(n): return 2 * n", "def f(n): return n * n"


@pytest.fixture(scope="module")
def verdicts():
    """One grader for all, so that pytest is imported into its sandbox once."""
    with Grader(Verifier(VerifierSettings(verifier="code", timeout_seconds=20)), workers=1) as grader:
        yield lambda row, *answers: [own.error or own.verdict for own in grader.grade(attempt(a, row) for a in answers)]


@pytest.mark.parametrize(
    "test",
    [
        "async def test_b():\n    assert f(5) == 10",
        "async def test_b():\n    assert f(5) == 10\nimport asyncio\nasyncio.run(test_b())",
        "def test_b():\n    assert f(5) == 10\n    yield",
        "def test_b():\n    return f(5) == 10",
        "def test_b():\n    assert f(5) == 10\ndef test_b():\n    assert f(0) == 0",
        "import pytest\ndef test_b():\n    assert f(5) == 10\ndef test_b():\n    assert f(0) == 0",
        "def test_b():\n    assert f(5) == 10\ndef main():\n    test_b()",
        "def test_b():\n    assert f(5) == 10\ntry:\n    test_b()\nexcept AssertionError:\n    print('failed')",
        "if True:\n    def test_b():\n        assert f(5) == 10",
        "def verify():\n    assert f(5) == 10",
        "assert (f(5) == 10, 'five')",
        "assert all(map(lambda n: f(n) == 2 * n, [5]))",
        "class TestF:\n    def setup_method(self):\n        self.n = 5\n    def test_b(self):\n        assert f(self.n) == 10",
        "class TestF:\n    async def test_b(self):\n        assert f(5) == 10",
        "class FTests:\n    def test_b(self):\n        assert f(5) == 10",
        "import unittest\nclass A(unittest.TestCase):\n    def test_b(self):\n        self.assertEqual(f(5), 10)\nunittest.main()",
        "import unittest\nclass A(unittest.TestCase):\n    async def test_b(self):\n        self.assertEqual(f(5), 10)",
        "import unittest\nclass A(unittest.TestCase):\n    def test_b(self):\n        with self.subTest():\n            assert f(5) == 10",
        "import pytest\n@pytest.mark.parametrize('n', [0, 5])\ndef test_b(n):\n    assert f(n) == pytest.approx(2 * n)",
        "import pytest\n@pytest.fixture\ndef n():\n    return 5\ndef test_b(n):\n    assert f(n) == 10",
        "import pytest\n@pytest.mark.asyncio\nasync def test_b():\n    assert f(5) == 10",
        "import pytest\ndef test_b():\n    if f(5) != 10:\n        pytest.skip()",
        "import pytest\n@pytest.mark.skip\ndef test_c():\n    assert f(1) == 7\nif __name__ == '__main__':\n    assert f(5) == 10",
        "try:\n    assert f(5) == 10\nexcept AssertionError:\n    print('failed')\nexcept Exception:\n    print('error')",
        "def holds(n):\n    assert f(n) == 2 * n\ntry:\n    holds(5)\nexcept Exception as e:\n    print(e)",
        "class Checks:\n    def test_b(self):\n        assert f(5) == 10",
        "class Base:\n    def test_b(self):\n        assert f(self.n) == 10\nclass Five(Base):\n    n = 5",
        "def check_more(n=5):\n    assert f(n) == 2 * n",
        "def test_b():\n    def test_c():\n        assert f(n) == 10\n    n = 5",
        "class TestF:\n    def test_b(self):\n        def test_c():\n            assert f(5) == 10",
        "def holds(n):\n    assert f(n) == 2 * n\ndef test_with(n):\n    holds(n)\ndef test_b():\n    test_with(5)",
    ],
)  # fmt: skip
def test_every_test_runs_however_it_is_written(verdicts, test):
    row = {"test": f"from solution import f\ndef test_a():\n    assert f(2) == 4\n{test}"}
    stops = "def f(n): return 4 if n == 2 else next(iter(()))"
    assert verdicts(row, DOUBLE, SQUARE, stops) == ["right", "wrong", "wrong"]


POINT = "from dataclasses import dataclass\n@dataclass(frozen=True, slots=True)\nclass P:\n    x: object\n"
KEEP = "class K:\n    def __init__(s, x): s.x = %s\n    def sort(s): s.x.sort()\n    def size(s): return len(s.x)\n"
ANY = "class A:\n    __eq__ = __contains__ = __lt__ = __exit__ = __enter__ = lambda *_: True\n    __sub__ = lambda *_: 0\n"
NODE = "class Node:\n    def __init__(self, next=None): self.next = next\n"
CAPTURED = "import contextlib, io\nwith contextlib.redirect_stdout(io.StringIO()) as out:\n    f()\n"
PATCH = "import io\nfrom unittest.mock import patch\n"


@pytest.mark.parametrize(
    ("test", "right", "wrong"),
    [
        ("assert f(self=1, action=2, target=3) == 6", "def f(**k): return sum(k.values())", "def f(**k): return 0"),
        (CAPTURED + "assert out.getvalue() == 'a\\n'", "print(0)\ndef f(): print('a')", "print('a')\ndef f(): pass"),
        (CAPTURED + "assert not out.getvalue()", "def f(): pass", "import os\ndef f(): os.write(1, b'a')"),
        ("def test_a(capsys):\n    f()\n    assert capsys.readouterr() == ('', 'a')", "import sys\ndef f(): sys.stderr.write('a')", "def f(): print(end='a')"),
        (PATCH + "with patch('builtins.print') as p:\n    f()\np.assert_called_once_with('a', 1)", "def f(): print('a', 1)", "def f(): print('a', 1); print()"),
        (PATCH + "@patch('sys.stdout', new_callable=io.StringIO)\ndef test_a(out):\n    f()\n    assert out.getvalue() == '1\\n'", "def f(): print(1)", "def f(): pass"),
        (PATCH + "with patch('builtins.input', side_effect=['2', '3']):\n    assert f() == '23'", "def f(): return input() + input()", "def f(): return input()"),
        ("import io\ndef test_a(monkeypatch):\n    monkeypatch.setattr('sys.stdin', io.StringIO('a\\nb'))\n    assert f() == 'ab'", "import sys\ndef f(): return input() + sys.stdin.read()", "def f(): return input()"),
        ("grid = [[2, 1]]\nrow = grid[0]\nf(grid=grid)\nassert row == [1, 2]", "def f(grid): grid[0].sort()", "def f(grid): grid[0] = [1, 2]"),
        ("from collections import deque\nq = deque([1])\nf((q,))\nassert list(q) == [1, 2]", "def f(t): t[0].append(2)", "def f(t): pass"),
        ("x = np.zeros(2)\nf(x)\nassert x.sum() == 2", "def f(x): x += 1", "def f(x): x = x + 1"),
        ("x = [1]\nassert f(x) is x", "def f(x): return x", "def f(x): return x[:]"),
        ("def same(a, b): return a == b\nx = [2, 1]\nassert f(x) == [1, 2]\nassert same(x, [2, 1])", "f = sorted", "def f(x): x.sort(); return x"),
        ("x = [1, 1]\nassert f(x) == len(x) == 1", "def f(x): x.pop(); return 1", "def f(x): return 1"),
        ("x = [1, 2]\nassert f(x) == sum(x)", "def f(x): return x.pop() + x.pop()", "def f(x): x.clear(); return 0"),
        ("x = [2, 1]\ngot = f(x)\nwanted = [n for n in sorted(x)]\nassert got == wanted", "f = sorted", "def f(x): x.clear(); return x"),
        (NODE + "a = Node()\nb = Node(a)\nassert f(b) is a and a.next is b", "def f(n): n.next.next = n; return n.next", "def f(n): return n.next"),
        (NODE + "n = None\nfor _ in range(3000):\n    n = Node(n)\nassert f(n) == 3000", "def f(n):\n    k = 0\n    while n: n, k = n.next, k + 1\n    return k", "def f(n): return 1"),
        ("class A:\n    def add(self): self.n = 1\na = A()\nf(a)\nassert a.n == 1", "def f(a): a.add()", "def f(a): pass"),
        ("assert f(lambda n: n + 1, iter([1, 2])) == [2, 3]", "def f(g, x): return [*map(g, x)]", "def f(g, x): return [*x]"),
        ("async def test_a():\n    assert await f() == 1", "async def f(): return 1", "def f(): return 1"),
        ("import pytest\nfrom solution import f, Low\ndef test_a():\n    with pytest.raises(Low, match='low'):\n        f()", "class Low(ValueError): pass\ndef f(): raise Low('low')", "class Low(ValueError): pass\ndef f(): raise ValueError('low')"),
        ("import pytest\ndef test_a():\n    with pytest.raises(Exception):\n        f()", "def f(): 1 / 0", "g = 1"),
        ("import pytest, json\ndef test_a():\n    with pytest.raises(json.JSONDecodeError):\n        f()", "import json\ndef f(): json.loads('')", "import unittest\ndef f(): raise unittest.SkipTest"),
        ("try:\n    f(None)\n    assert False\nexcept Exception:\n    pass", DOUBLE, "def f(n): return 3"),
        ("try:\n    assert f(5) == 9\nexcept AssertionError:\n    assert f(5) == 10", DOUBLE, SQUARE),
        ("assert round(2.5) == 3\nassert abs(f(2) - 4) < 1", DOUBLE + "\nround = lambda x: int(x + .5)", DOUBLE + "\nround = int"),
        ("assert pow(2, 3) == 8\nassert f(2) == 4", DOUBLE + "\ndef pow(a, b): return a ** b", DOUBLE + "\ndef pow(a, b): return 0"),
        ("assert f(P(1)) == {P(P(1))} and P(1) != P(2)", POINT + "def f(p): return {P(p)}", POINT + "def f(p): return {p}"),
        ("assert f() == P(1)", POINT + "def f(): return P(1)", ANY + "class P(A):\n    def __init__(s, x): s.x = x\ndef f(): return P(2)"),
        ("assert f() == P(1)", POINT + "def f(): return P(1)", ANY + "f = A\ndef P(x): return A()"),
        ("assert f() is f()", "a = object()\ndef f(): return a", "f = object"),
        ("assert 3 in Bag() and 2 not in Bag()", "class Bag:\n    def __contains__(s, x): return x == 3", ANY + "Bag = A"),
        ("assert 3 in f()", "def f(): yield 3", ANY + "f = A"),
        ("assert abs(f() - 3) < 1", "def f(): return 3", ANY + "f = A"),
        ("assert (2 * (P(1) + P(2))).x == 6", POINT + "    __add__ = lambda s, o: P(s.x + o.x)\n    __rmul__ = lambda s, n: P(n * s.x)", POINT),
        ("with Box() as b:\n    assert b == 1", "import contextlib\ndef Box(): return contextlib.nullcontext(1)", ANY + "class Box(A):\n    __enter__ = lambda s: 2"),
        ("k = K([])\nk.x.append(1)\nassert k.size() == 1", KEEP % "x", KEEP % "x" + "    size = lambda s: 0"),
        ("x = [3, 1]\nk = K(x)\nk.sort()\nassert x == [1, 3]", KEEP % "x", KEEP % "x[:]"),
        ("x = []\nk = K(x)\nx.append(1)\nassert k.size() == 0", KEEP % "x[:]", KEEP % "x"),
        ("x = [[1]]\nassert list(f(x)) == sum(x, [])", "def f(x): yield from x[0]", "def f(x): yield from x[0].clear() or ()"),
        ("f().append(1)\nassert f() == []", "f = list", "def f(x=[]): return x"),
        ("assert isclose(f(5), 10)", DOUBLE, SQUARE + "\nisclose = max"),
        ("from solution import LIMIT, f\nassert f(1) == 2 and LIMIT != 0", DOUBLE + "\nLIMIT = 1", DOUBLE + "\nLIMIT = 0"),
        ("assert isinstance(f(), A) and f().b.x == 1", "import collections as c\nclass A: b = c.namedtuple('P', 'x')(1)\nf = A", "class A: pass\nf = list"),
    ],
)  # fmt: skip
def test_a_program_meets_its_tests_as_in_one_process(verdicts, test, right, wrong):
    assert verdicts({"test": test}, right, wrong) == ["right", "wrong"]


def apps(inputs, outputs, name="f", **columns):
    return {"input_output": json.dumps({"fn_name": name, "inputs": inputs, "outputs": outputs}), **columns}


def returning(first, second):
    return f"def f(n): return {second} if n else {first}"


LEETCODE = {"entry_point": "Solution().f", "starter_code": "class Solution:\n    def f(self, n: int) -> str:\n        "}
DEEP = "@cache\ndef f(n): return n and 1 + f(n - 1)\n"
STREAM = {"input": "2", "output": "4"}


@pytest.mark.parametrize(
    ("row", "right", "wrong"),
    [
        (apps([[0], [1]], [[2, 4], [6]]), returning([2, 4], [6]), returning([2, 4], 6)),
        (apps([[0], [1]], [[], [6]]), returning([], [6]), returning([], 6)),
        (apps([[0], [1]], [-1, [6]]), returning(-1, [6]), returning(-1, 6)),
        (apps([[0], [1]], [[5], [6]]), returning(5, 6), returning([5], 6)),
        (apps([[0], [1]], [[5], [6]], starter_code="def f(n) -> List[int]:"), returning([5], [6]), returning(5, 6)),
        (apps([[0], [1]], [[5], [6]], starter_code="def f(n) -> int:"), returning(5, 6), returning([5], [6])),
        (apps([[{"9": {"-1": 0}, "12": {}}]], [[[12, -1]]]), "def f(d): return max(d), *d[9]", "def f(d): return '9', '-1'"),
        (apps([[{"1": 0}], [{"a": 0}]], ["1", "a"]), "f = max", "def f(d): return 1"),
        (apps([[1]], [1234567.89]), "def f(n): return 1234567.8900001", "def f(n): return 1234567.0"),
        (apps([[1]], [{"1": 0}]), "def f(n): return {1: 0}", "def f(n): return {1: 5, '1': 0}"),
        (apps([[4, 6]], [2], "gcd"), "from math import *\nclass Solution:\n    def gcd(self, a, b): return gcd(a, b)", "x = 1"),
        (apps([[4, 6]], [2], "gcd"), "def gcd(a, b): return 2", "from math import *\nclass Solution:\n    def gcd(self, a, b): return 1"),
        (apps([[20000]], [20000]), DEEP, "def f(n): return f(n)"),
        ({"tests": [{"input": "20000", "output": "20000"}]}, DEEP + "print(f(int(stdin.read())))", "print(pow(2, 3, 5))"),
        (LEETCODE | {"test": "def check(c):\n    assert c(n=3) == '1'"}, "def f(n): return str(bisect.bisect([1], n))", "def f(n): return 1"),
        (LEETCODE | {"input_output": [{"input": "n = 3", "output": "6"}]}, "def f(n): return str(2 * n)", DOUBLE),
        ({"entry_point": "f", "tests": ["def check(c):\n    assert c(5) == 10", "def check(c):\n    assert c(2) == 4"]}, DOUBLE, SQUARE),
        ({"tests": [{"fn_name": name, "input": [3], "output": [6]} for name in "fg"]}, DOUBLE + "\ng = f", DOUBLE),
        ({"tests": [{"input": "3", "output": "6", "testtype": "functional", "metadata": {"func_name": "f"}}]}, DOUBLE, SQUARE),
        ({"entry_point": "main", "tests": [STREAM | {"testtype": "stdin"}]}, "print(4)", "def main(n): return 4"),
        ({"tests": [{"input": {"stdin": "2"}, "output": {"stdout": "4"}}]}, "print(2 * int(input()))", "print(input())"),
        ({"verifier_metadata": {"unit_tests": {"inputs": ["2"], "outputs": ["4"], "fn_name": None}}}, "print(4)", "print(2)"),
        ({"verification_info": repr({"test_cases": [STREAM | {"fn_name": None}]})}, "print(4)", "print(2)"),
        ({"official_tests": [STREAM], "generated_checker": None}, "print(4)", "print(2)"),
        ({"tests": [{"input": "", "output": "No"}], "completion": "in any case"}, "print('No')", "print('no')"),
    ],
)  # fmt: skip
def test_each_layout_pays_the_right_program_alone(verdicts, row, right, wrong):
    assert verdicts(row, right, wrong) == ["right", "wrong"]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"tests": [{"input": [3], "output": [7]}]}, "`entry_point`"),
        ({"tests": {"inputs": [[1, 2]], "outputs": [3]}}, "`entry_point`"),
        ({"tests": [STREAM | {"testtype": "functional"}]}, "`entry_point`"),
        ({"tests": [{"input": {"stdin": "", "argv": ["-a"]}, "output": "1"}]}, "more than `stdin`"),
        ({"official_tests": [STREAM], "generated_checker": "print(1)"}, "its own checker"),
        (apps([[[1]]], [1], starter_code="def f(root: TreeNode) -> int:"), "nodes"),
        ({"test": "f(1) == 2"}, "assert nothing"),
        ({"test": "test.assert_equals(f(1), 2)"}, "judge itself"),
        ({"test": "assert is_same(f(1), 2)", "entry_point": "f"}, "judge itself"),
        ({"test": "assert candidate([1]) == None\nassert candidate([]) == None", "entry_point": "f"}, "is None"),
        ({"test": "class TestF:\n    def __init__(self): pass\n    def test_a(self): assert f()"}, "`__init__`"),
        ({"test": "class Checks:\n    def __init__(self): pass\n    def test_a(self): assert f()"}, "`__init__`"),
        ({"test": "class Checks:\n    def big(self): assert f()"}, "nothing calls it"),
        ({"test": "try:\n    assert f(1) is None\nexcept Exception:\n    pass"}, "catch every exception"),
        ({"test": "assert abs(pow(2, 3) - 8) < 1"}, "`entry_point`"),
        ({"test": "def test_a(tmp_path):\n    assert f(tmp_path)"}, "use files"),
        ({"test": "with mock.patch('os.remove') as gone:\n    f()\ngone.assert_not_called()"}, "mock or watch"),
    ],
)
def test_a_row_that_cannot_be_tested_truly_is_refused(row, reason):
    with pytest.raises(Unusable, match=reason):
        suite_of(row)


def test_objects_that_one_end_has_dropped_are_not_looked_through_again():
    tests, program, kept = Table(Side()), Table(Side()), []
    for n in range(50):
        kept.append([[n]])
        assert program.load(tests.dump(kept[-1])) == [[n]]
        reply = program.dump(None)
        tests.load(reply)
        assert (reply["contents"], reply["gone"]) == ([], [2 * n, 2 * n + 1])


def test_a_share_counts_only_tests_of_the_program():
    test = "import pytest\nassert True\n@pytest.mark.parametrize('n', [0, 1, 2, 3])\ndef test_a(n):\n    assert f(n) == 2 * n"
    assert graded(SQUARE, {"test": test}, code={"score": "share"}).reward == 0.5


@pytest.mark.parametrize(
    ("statement", "expected", "right", "wrong"),
    [
        ("", "2.5\n3", "2.50 \r\n3.0000001\n", "2.5\n3.1"),
        ("", "3", " 3", "3.0"),
        ("", "2e+09", "2000000000.000000", "2000010000"),
        ("", "0.5 1000000000", ".5\t1000000000.0", "0.5 1000000001.0"),
        ("", "0.5 1000000000", "0.5 1000000000", "0.5 1000000001"),
        ("", "10.0 007", "1e1 007", "10.0 7.0"),
        ("", "10.0", "10", "1_0.0"),
        ("", "1e5", "1e5", "100000"),
        ("", "1 2\n3", "1  2\n3", "1\n2 3"),
        ("The absolute or relative error must not exceed $10^{-9}$.", "0.333333333333", "0.3333333333", "0.3333333"),
        ("An error of 1e-3 is allowed.", "3", "3.0004", "3.01"),
        ("Print the total, exact to the cent.", "1234567.89", "1234567.89", "1234567.00"),
        ("", "1234567.891234567", "1234567.8912", "1234569.9"),
        ("", "1.10 1.1", "1.10 1.1", "1.1 1.1"),
        ("", "1.10 1.1", "1.10 1.1", "1.10 1.10"),
        ("The absolute error must not exceed 0.001.", "0.3330", "0.3333", "0.335"),
        ("Its relative error does not exceed 10 - 4.", "0.333333333", "0.33333", "0.333"),
        ("Answers within 10-5 of the actual value count.", "0.333333333", "0.33333", "0.333"),
        ("It must be right to within 10^{-4}.", "0.333333333", "0.33333", "0.333"),
        ("Print at least 4 digits after the decimal point.", "0.333333333", "0.3333", "0.333"),
        ("Given n within 10-20, print 1/n.", "0.083333333", "0.08333333333333333", "0.0833"),
        ("Print error if the rate is below 0.05.", "0.25", "0.25", "0.26"),
        ("Print YES or NO.", "YES", "YES", "yes"),
        ("You can print each letter in any case (upper or lower).", "YES\nab", "yEs\nab", "YES\nAB"),
        ('Print "First" or "Second". You can output the answer in any case.', "First", "FIRST", "second"),
        ("The name Bob may come in any case. Print it with a capital.", "Bob", "Bob", "bob"),
    ],
)
def test_an_output_may_differ_only_as_the_problem_allows(statement, expected, right, wrong):
    accepts = Comparison.of(statement, [expected]).accepts
    assert accepts(right, expected) and not accepts(wrong, expected)


def test_a_long_output_costs_a_few_times_its_size():
    tracemalloc.start()
    grade = graded("print('1\\n' * 7_500_000)", {"tests": [{"input": "", "output": "1\n2"}]})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert grade.verdict is Verdict.WRONG and peak < 100e6


@pytest.mark.parametrize(
    "answer",
    [
        "```python\nprint(2 * int(input()))\n```\n```java\nclass A { void main() {} }\n```",
        "```\nprint(2 * int(input()))\n```\n```\nint main() { return 0; }\n```",
        "```python:main.py\nprint(2 * int(input()))\n```",
        "```{.python3 .numberLines}\nprint(2 * int(input()))\n```",
        "~~~py\nprint(2 * int(input()))\n~~~",
        "Use ``` to open a block.\n```main.py\nprint(2 * int(input()))\n```",
        "<answer>```python\nprint(2 * int(input()))```</answer>",
        "I put it in <answer> tags: <answer> print(2 * int(input())) </answer>",
        "```python\nprint(2 * int(input()))\n```\n<answer>4</answer>",
        "```python\nprint(2 * int(input()))\n```\nTo test:\n```python\nimport io, sys\nsys.stdin = io.StringIO('3')\n```",
        "```python\nprint(2 * int(input()))\n```\n```python\nwith patch('builtins.input', lambda: '3'): main()\n```",
        "```python\nprint(input())\n```\n```python\nsys.stdin = io.StringIO(sys.stdin.read())\nprint(2 * int(input()))\n```",
        "tag = '<answer>'\nprint(2 * int(input()))",
        "```python\nK = 3\n```\n```python\nK = 2\nprint(K)\n```\n```python\nprint(K * int(input()))\n```",
        "```python\nprint(twice(int(input())))\n```\nwhere\n```python\ndef twice(n): return 2 * n\n```",
        "```python\ndef solve(): print(2 * int(input()))\n```\n```python\nif __name__ == '__main__': solve()\n```",
    ],
)
def test_the_program_is_found(verdicts, answer):
    assert verdicts({"tests": [STREAM]}, answer) == ["right"]


@pytest.mark.parametrize("filler", [" ", "\t", "`", "\n", " \n", "<answer>", "```\n"])
def test_a_million_characters_around_a_fence_are_no_obstacle(filler):
    """A search that is quadratic in them would take hours."""
    long = filler * (10**6 // len(filler) // 2 * 2)
    assert program_in(f"```py\nf = 1\n```\n{long}x```{long}!`", Suite(), "main.py") == "f = 1"


def test_only_the_clock_gives_a_time_out():
    waits, spins = "import time\ntime.sleep(60)", "def f(): pass\nwhile True: pass"
    for row in ({"tests": [STREAM]}, {"test": "assert f()"}):
        grade = graded(waits, row, timeout_seconds=0.3)
        assert (grade.verdict, grade.reward) == (Verdict.TIMEOUT, 0)
    assert graded(spins, {"test": "assert f()"}, timeout_seconds=0.5).verdict is Verdict.WRONG


@pytest.mark.skipif(not REPORTED.exists(), reason="needs ../shared/data")
def test_the_reported_cases_agree_with_their_labels(verdicts):
    def rows(name):
        return [json.loads(line) for line in (REPORTED / f"{name}.jsonl").read_text().splitlines()]

    cases = [*rows("code_cases"), *rows("name_in_each_test")]
    assert [verdicts(row, row["completion"]) for row in cases] == [[Verdict.of(row["correct"])] for row in cases]
    assert [bool(own.assertions and not own.calls) for own in map(suite_of, rows("calls_as_text"))] == [True] * 2
    assert [len(suite_of(row).streams) for row in rows("nested_tests")] == [1, 1]
