"""Runs one program against one row's tests."""

import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass

from sgpo_core.config.reward import VerifierSettings
from sgpo_core.problems.cleaning.suites import Suite
from sgpo_core.rewards.code.sandbox import Ended, Sandbox, SandboxError, modules_for

# After this many, the tests that are left count as failed.
_MOST_TIME_OUTS = 2
_TESTS_SECONDS = 60
_NOT_STARTED = (126, 127)
# Contest sites have these imported, and so the answers to their problems leave them out.
_CONTEST_IMPORTS = """
import bisect, collections, functools, heapq, itertools, math, random, re, string, sys
from bisect import *; from collections import *; from functools import *; from heapq import *
from itertools import *; from math import *; from typing import List, Optional
from builtins import pow
"""
_DECIMAL = re.compile(r"-?\d+\.\d+(?:[eE][-+]?\d+)?")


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

    @property
    def is_right(self) -> bool:
        return self.passed == self.tests


def run_tests(program: str, suite: Suite, settings: VerifierSettings, tests_sandbox: Callable[[], Sandbox]) -> Result:
    """Each program gets a new sandbox, in which no expected value ever is. Assertions run in `tests_sandbox`."""
    code, stops_early = settings.code, settings.code.score == "all"
    with Sandbox(settings) as sandbox:
        if (built := _build(program, sandbox, settings)) and not built.ok:
            return Result(0, 1, compiled=False, complaint=built.stderr)
        if not suite.streams:
            return _call(_Callee(sandbox, program, suite), suite, tests_sandbox(), stops_early)
        passed, time_outs, seconds = 0, 0, 0.0
        for given, expected in suite.streams:
            ended = _run_command(code.run, given, sandbox) if code.run else sandbox.run_python(program, given)
            is_right = ended.ok and same_output(ended.stdout, expected)
            passed, time_outs, seconds = passed + is_right, time_outs + (ended.limit == "time"), seconds + ended.seconds
            if (stops_early and not is_right) or time_outs == _MOST_TIME_OUTS:
                break
        return Result(passed, len(suite.streams), seconds, complaint=None if passed or ended.ok else ended.stderr)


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


def same_output(printed: str, expected: str) -> bool:
    """Every line and word counts, but not the spaces between them. Decimals may differ by a millionth."""
    own, wanted = ([line.split() for line in text.strip().split("\n")] for text in (printed, expected))
    if own == wanted or list(map(len, own)) != list(map(len, wanted)):
        return own == wanted
    return all(map(_same_word, printed.split(), expected.split()))


def _same_word(word: str, expected: str) -> bool:
    try:
        return word == expected or bool(
            _DECIMAL.fullmatch(expected) and math.isclose(float(word), float(expected), rel_tol=1e-6, abs_tol=1e-6)
        )
    except ValueError:
        return False


def _build(program: str, sandbox: Sandbox, settings: VerifierSettings) -> Ended | None:
    code = settings.code
    if code.run:
        return sandbox.build(code.compile or "true", code.file, program)
    # Only this score tells a syntax error from a failed test.
    return sandbox.run_python(f"compile({program!r}, 'main.py', 'exec')") if code.score == "speed" else None


class _Callee:
    """A program whose functions are called. After it has ended, the next call loads it again."""

    def __init__(self, sandbox: Sandbox, program: str, suite: Suite) -> None:
        self._sandbox, self._running, self._time_outs = sandbox, False, 0
        starter = _CONTEST_IMPORTS * bool(suite.calls) + suite.helpers
        self._loading = json.dumps({"starter": starter, "program": program, "entry_point": suite.entry_point})
        self.seconds, self.called = 0.0, False

    def answer(self, call: str) -> str | None:
        self.called = True
        if not self._running and self._time_outs < _MOST_TIME_OUTS:
            self._heard(self._sandbox.converse(modules_for("host", "values"), self._loading))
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
        self.seconds, self._time_outs = self.seconds + reply.seconds, self._time_outs + (reply.limit == "time")
        return None


def _call(callee: _Callee, suite: Suite, tests: Sandbox, stops_early: bool) -> Result:
    job = {"source": suite.assertions, "starter": suite.helpers, "entry_point": suite.entry_point}
    line = json.dumps(job | {"pairs": suite.calls, "stops_early": stops_early})
    said = tests.converse(modules_for("checker", "values", "remote"), line, seconds=_TESTS_SECONDS)
    while isinstance(said, str) and "call" in (message := json.loads(said)):
        said = tests.say(json.dumps(callee.answer(message["call"])))
    if isinstance(said, Ended):
        if not (callee.called and said.limit):
            raise BrokenTests(f"its tests ended early ({said.limit or said.stderr.strip()[-200:] or said.status})")
        # A program can keep its tests busy, as with an endless generator.
        return Result(0, 1)
    if "error" in message:
        raise BrokenTests(message["error"])
    passed = message["passed"] if callee.finish() else min(message["passed"], message["tests"] - 1)
    return Result(passed, message["tests"], callee.seconds)
