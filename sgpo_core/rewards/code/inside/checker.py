"""Runs a row's assertions. It holds the expected values, and none of the program's code runs here."""

from __future__ import annotations

import ast
import base64
import builtins
import copy
import json
import math
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from types import ModuleType
from typing import Any

from sgpo_core.rewards.code.inside.remote import Program, Remote, Unsendable, finished, is_fault_of_tests
from sgpo_core.rewards.code.inside.rewriting import called_names, rewritten, source_of_class
from sgpo_core.rewards.code.inside.values import is_close

_COROUTINE = 0x80
_ALIASES = {"np": "numpy", "pytest": "pytest"}
# Tests often count on a solution's import of these, and judge with them.
_JUDGES = {"isclose": math.isclose, "deepcopy": copy.deepcopy}
_STANDARD = getattr(sys, "stdlib_module_names", ("collections", "itertools", "math", "random", "re", "string"))


class _Stop(BaseException):
    pass


class _Solution(ModuleType):
    """For tests that import the program's names."""

    def __init__(self, program: Program, called: set[str]) -> None:
        super().__init__("solution")
        self.__program, self.__called, self.__all__ = program, called, list[str]()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return Remote(self.__program, name) if name in self.__called else self.__program.named(name)


class _Names(dict[str, Any]):
    """Python's built-in names, so that a program cannot replace `abs`; then its modules; and then the program's."""

    def __init__(self, solution: _Solution, called: set[str]) -> None:
        super().__init__(vars(builtins), **_JUDGES)
        self._solution, self._called = solution, called

    def __missing__(self, name: str) -> Any:
        if name.startswith("__"):
            raise KeyError(name)
        if name in _ALIASES or (name in _STANDARD and name not in self._called):
            return __import__(_ALIASES.get(name, name))
        return getattr(self._solution, name)


class Checker:
    def __init__(self, program: Program, stops_early: bool) -> None:
        self._program, self._stops_early = program, stops_early
        self._passed: dict[int, bool] = {}
        self._count, self._is_whole = 0, True
        self._not_yet_run: dict[Callable[..., None], tuple[Any, ...]] = {}
        """The tests' functions, with the arguments that they get if the tests do not call them."""

    def run(self, calls: list[Any], **assertions: Any) -> dict[str, Any]:
        program = self._program
        try:
            self._run_calls(calls)
            if assertions["source"]:
                self._run_assertions(**assertions)
        except Unsendable as error:
            return {"error": f"its tests pass {error} to the program, which cannot be sent to another sandbox"}
        except BaseException as error:
            if not (program.requests or isinstance(error, _Stop)) or is_fault_of_tests(error):
                remedy = ". Add the package to reward.sandbox.packages" * isinstance(error, ModuleNotFoundError)
                return {"error": f"its tests raised {error!r} on their own{remedy}"}
            self._is_whole = False
        if not program.requests:
            return {"error": "its tests never call the program"}
        tests, passed = max(self._count, 1), sum(self._passed.values())
        is_right = self._is_whole and not program.abandoned and all(self._passed.values())
        return {"passed": tests if is_right else min(passed, tests - 1), "tests": tests}

    def _next_test(self) -> int:
        self._count += 1
        return self._count - 1

    def _run_calls(self, calls: list[Any]) -> None:
        self._count = len(calls)
        readings = list(range(len(calls[0][3]) if calls else 0))
        for number, (function, arguments, keywords, results) in enumerate(calls):
            with self._guard(number):
                value = finished(Remote(self._program, function)(*arguments, **keywords))
                fitting = [reading for reading in readings if _same(value, results[reading])]
                assert fitting
                readings = fitting

    def _run_assertions(self, source: str, starter: str, entry_point: str | None, with_pytest: bool) -> None:
        program, tree = self._program, ast.parse(source)
        program.watches_arguments, program.may_stop_iteration = True, "StopIteration" in source
        program.source_of_class = cache(partial(source_of_class, tree))
        if "random" in source:
            __import__("random").seed(0)
        called = called_names(tree)
        sys.modules["solution"] = solution = _Solution(program, called)
        names = vars(module := ModuleType("__main__"))
        names.update(__builtins__=_Names(solution, called), __guard__=self._guard, __given__=program.as_given)
        names.update(__check__=self._check, __test_function__=self._test_function)
        exec(starter, names)
        names.pop("Solution", None)
        known = {*names, *vars(builtins), *_JUDGES} - {entry_point or ""}
        if entry_point:
            self._candidate = names[entry_point] = names["candidate"] = Remote(program, entry_point)
            known.add("candidate")
        exec(compile(rewritten(tree, known, with_pytest, self._next_test), "tests.py", "exec"), names)
        self._run_the_rest()
        if with_pytest:
            self._run_pytest(module, called)
            self._run_the_rest()

    def _run_the_rest(self) -> None:
        """One may define another. Those without arguments come first, since they may call `check`."""
        while waiting := self._not_yet_run:
            function = min(waiting, key=lambda own: len(waiting[own]))
            function(*waiting[function])

    def _run_pytest(self, module: ModuleType, called: set[str]) -> None:
        from sgpo_core.rewards.code.inside.under_pytest import outcomes

        for passed in outcomes(module, called, self._program, self._stops_early):
            self._passed[self._next_test()] = passed

    def _test_function(self, number: int) -> Callable[[Callable[[], Any]], Callable[[], None]]:
        """Its failure counts whoever calls it, and even if they catch it."""

        def decorate(function: Callable[[], Any]) -> Callable[[], None]:
            def run() -> Any:
                self._not_yet_run.pop(run, None)
                with self._guard(number):
                    assert finished(function()) is not False

            self._not_yet_run[run] = ()
            return _callable_as(function, run)

        return decorate

    def _check(self, function: Callable[[Any], Any]) -> Callable[..., None]:
        def run(candidate: Any) -> None:
            self._not_yet_run.pop(run, None)
            was_whole, self._is_whole = self._is_whole, False
            self._is_whole = finished(function(candidate)) is not False and was_whole

        self._not_yet_run[run] = (self._candidate,)
        return _callable_as(function, run)

    @contextmanager
    def _guard(self, number: int) -> Iterator[None]:
        before = self._program.abandoned
        try:
            yield
            passed = self._program.abandoned == before
        except BaseException as error:
            if isinstance(error, _Stop) or is_fault_of_tests(error):
                raise
            passed = False
        self._passed[number] = passed and self._passed.get(number, True)
        if self._stops_early and not passed:
            raise _Stop


def _callable_as(function: Callable[..., Any], run: Callable[..., None]) -> Callable[..., Any]:
    """What the tests' own call of it gets. An async one is left to them, and is run once more at the end."""
    return function if function.__code__.co_flags & _COROUTINE else run


def _same(value: Any, expected: Any) -> bool:
    """As far as JSON, which the expected value was kept in, can tell."""
    if isinstance(expected, (list, tuple)):
        return isinstance(value, (list, tuple)) and len(value) == len(expected) and all(map(_same, value, expected))
    if isinstance(expected, dict):
        if not (isinstance(value, dict) and len(value) == len(expected)):
            return False
        own = {str(key): each for key, each in value.items()}
        return all(str(key) in own and _same(own[str(key)], each) for key, each in expected.items())
    if isinstance(expected, float) and isinstance(value, (int, float)):
        return is_close(value, repr(expected))
    return type(value) in (type(None), bool, int, float, str, set) and bool(value == expected)


def main() -> None:
    with os.fdopen(3) as requests, os.fdopen(os.dup(3), "w", buffering=1) as replies:

        def ask(call: str) -> str | None:
            replies.write(json.dumps({"call": call}) + "\n")
            return json.loads(requests.readline())  # type: ignore[no-any-return]

        # It comes from sgpo, and JSON would lose keys that are numbers.
        job = pickle.loads(base64.b64decode(requests.readline()))
        replies.write(json.dumps(Checker(Program(ask), job.pop("stops_early")).run(**job)) + "\n")
        requests.read()
