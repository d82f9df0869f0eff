"""Runs one program against one row's tests."""

import base64
import json
import pickle
from collections.abc import Callable
from dataclasses import dataclass

from sgpo_core.config.code import CodeSettings
from sgpo_core.config.reward import VerifierSettings
from sgpo_core.problems.cleaning.suites import Suite
from sgpo_core.rewards.code.outputs import Comparison
from sgpo_core.rewards.code.sandbox import Ended, Sandbox, SandboxError, modules_for

# After this many, the tests that are left count as failed.
_MOST_TIME_OUTS = 2
_TESTS_LIMITS = {"seconds": 60, "output": 2**28}
_NOT_STARTED = (126, 127)
_PYTEST = ("pytest", "_pytest", "py", "pluggy", "iniconfig", "packaging", "pygments")
_STARRED = (
    *("string", "re", "datetime", "collections", "heapq", "bisect", "copy", "math", "random", "statistics"),
    *("itertools", "functools", "operator", "io", "sys", "json"),
)
# LiveCodeBench's, in its order. Contest sites have these imported, so the answers to their problems leave them out.
_CONTEST_PRELUDE = (
    "".join(f"from {module} import *\n" for module in (*_STARRED, "builtins", "typing"))
    + f"import {', '.join(_STARRED)}\nsys.setrecursionlimit(50_000)\n"
)


class BrokenTests(SandboxError):
    pass


@dataclass(frozen=True)
class Result:
    passed: int
    tests: int
    seconds: float = 0.0
    """The program's processor time."""
    compiled: bool = True
    complaint: str | None = None
    """What the compiler or the program said as it failed, if it never ran to its end."""
    is_late: bool = False
    """Whether the clock ended it, so that it might have passed more tests on a machine that is less busy."""

    @property
    def is_right(self) -> bool:
        return self.passed == self.tests


def for_tests(settings: VerifierSettings) -> VerifierSettings:
    """Their sandbox also holds pytest."""
    sandbox = settings.sandbox.model_copy(update={"packages": (*settings.sandbox.packages, *_PYTEST)})
    return settings.model_copy(update={"sandbox": sandbox})


def run_tests(program: str, suite: Suite, settings: VerifierSettings, tests_sandbox: Callable[[], Sandbox]) -> Result:
    """Each program gets a new sandbox, in which no expected value ever is. Assertions run in `tests_sandbox`."""
    with Sandbox(settings) as sandbox:
        if (built := _build(program, sandbox, settings)) and not built.ok:
            return Result(0, 1, compiled=False, complaint=built.stderr, is_late=built.limit == "clock")
        if suite.streams:
            return _feed(program, suite, sandbox, settings.code)
        return _call(_Callee(sandbox, program, suite), suite, tests_sandbox(), settings.code.score == "all")


def _feed(program: str, suite: Suite, sandbox: Sandbox, code: CodeSettings) -> Result:
    comparison = Comparison.of(suite.statement, [expected for _, expected in suite.streams])
    passed, seconds, limits = 0, 0.0, []
    for given, expected in suite.streams:
        if code.run:
            ended = _run_command(code.run, given, sandbox)
        else:
            ended = sandbox.run_python(program, given, _CONTEST_PRELUDE)
        is_right = ended.ok and comparison.accepts(ended.stdout, expected)
        passed, seconds = passed + is_right, seconds + ended.seconds
        limits.append(ended.limit)
        if (code.score == "all" and not is_right) or _is_out_of_time(limits):
            break
    complaint = None if passed or ended.ok else ended.stderr
    return Result(passed, len(suite.streams), seconds, complaint=complaint, is_late="clock" in limits)


def _is_out_of_time(limits: list[str | None]) -> bool:
    return limits.count("time") + limits.count("clock") >= _MOST_TIME_OUTS


def _run_command(command: str, given: str, sandbox: Sandbox) -> Ended:
    if (ended := sandbox.run_command(command, given)).status in _NOT_STARTED and ended.stderr.startswith("sh: "):
        raise BrokenTests(f"reward.code.run does not start ({ended.stderr.strip()})")
    return ended


def missing_command(settings: VerifierSettings) -> str | None:
    """Why the language's first command cannot start in the sandbox. Later, it would look like a bad program."""
    code = settings.code
    if not (command := code.compile or code.run):
        return None
    with Sandbox(settings) as sandbox:
        ended = sandbox.build(command, code.file, "")
    return ended.stderr.strip() if ended.status in _NOT_STARTED else None


def _build(program: str, sandbox: Sandbox, settings: VerifierSettings) -> Ended | None:
    code = settings.code
    if code.run:
        return sandbox.build(code.compile or "true", code.file, program)
    # Only this score tells a syntax error from a failed test.
    return sandbox.run_python(f"compile({program!r}, 'main.py', 'exec')") if code.score == "speed" else None


class _Callee:
    """A program whose functions are called. After it has ended, the next call loads it again."""

    def __init__(self, sandbox: Sandbox, program: str, suite: Suite) -> None:
        self._sandbox, self._running, self._prelude = sandbox, False, _CONTEST_PRELUDE * suite.is_contest
        tested = list(suite.names) if suite.entry_point else []
        self._loading = json.dumps({"starter": self._prelude + suite.helpers, "program": program, "tested": tested})
        self.seconds, self.called = 0.0, False
        self.limits: list[str | None] = []

    def answer(self, call: str) -> str | None:
        self.called = True
        if not self._running and not _is_out_of_time(self.limits):
            self._heard(self._sandbox.converse(modules_for("host", "values"), self._loading, self._prelude))
        return self._heard(self._sandbox.say(call)) if self._running else None

    def finish(self) -> bool:
        """Returns whether it kept to its limits to the end."""
        if not self._running:
            return True
        self._heard(ended := self._sandbox.finish())
        return ended.limit is None

    def _heard(self, reply: str | Ended) -> str | None:
        self._running = isinstance(reply, str)
        if isinstance(reply, str):
            return reply
        self.seconds += reply.seconds
        self.limits.append(reply.limit)
        return None


def _call(callee: _Callee, suite: Suite, tests: Sandbox, stops_early: bool) -> Result:
    job = {"source": suite.assertions, "starter": suite.helpers, "entry_point": suite.entry_point}
    options = {"calls": list(map(tuple, suite.calls)), "with_pytest": suite.needs_pytest, "stops_early": stops_early}
    modules = modules_for("checker", "values", "remote", "rewriting", *["under_pytest"] * suite.needs_pytest)
    said = tests.converse(modules, base64.b64encode(pickle.dumps(job | options, 4)).decode(), "", **_TESTS_LIMITS)
    while isinstance(said, str) and "call" in (message := json.loads(said)):
        said = tests.say(json.dumps(callee.answer(message["call"])))
    if isinstance(said, Ended):
        if not (callee.called and said.limit):
            raise BrokenTests(f"its tests ended early ({said.limit or said.stderr.strip()[-200:] or said.status})")
        # A program can keep its tests busy, as with an endless generator.
        return Result(0, 1, is_late=said.limit == "clock")
    if "error" in message:
        raise BrokenTests(message["error"])
    passed = message["passed"] if callee.finish() else min(message["passed"], message["tests"] - 1)
    return Result(passed, message["tests"], callee.seconds, is_late="clock" in callee.limits)
