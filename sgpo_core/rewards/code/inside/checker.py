"""Runs a row's assertions. It holds the expected values, and none of the program's code runs here."""

from __future__ import annotations

import ast
import builtins
import json
import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from sgpo_core.rewards.code.inside.remote import Program, Remote, Unsendable

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class _Stop(BaseException):
    pass


class _Names(dict[str, Any]):
    """Python's built-in names, so that a program cannot replace `abs`; then its modules; and then the program's."""

    def __init__(self, program: Program, called: set[str]) -> None:
        super().__init__(vars(builtins))
        self._program, self._called = program, called

    def __missing__(self, name: str) -> Any:
        is_module = name in sys.stdlib_module_names and name not in self._called
        if name == "np":
            return __import__("numpy")
        return __import__(name) if is_module else Remote(self._program, name)


class _Solution(ModuleType):
    """For tests that import the program's names."""

    def __init__(self, name: str, program: Program) -> None:
        super().__init__(name)
        self.__program, self.__all__ = program, list[str]()

    def __getattr__(self, name: str) -> Remote:
        if name.startswith("__"):
            raise AttributeError(name)
        return Remote(self.__program, name)


class Checker:
    def __init__(self, program: Program, stops_early: bool) -> None:
        self._program, self._stops_early = program, stops_early
        self._passed: dict[int, bool] = {}
        self._count = 0

    def run(self, source: str, starter: str, entry_point: str | None, pairs: list[Any]) -> dict[str, Any]:
        program, tree, whole = self._program, ast.parse(source), True
        names = self._namespace(tree, entry_point)
        # A program could empty an input from which the tests then work out what they expect.
        helpers = (node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
        program.may_change_arguments = all(name.startswith(("check", "test")) for name in helpers)
        try:
            exec(starter, names)
            if entry_point:
                names[entry_point] = names["candidate"] = names["__entry_point__"]
            self._count = len(pairs)
            for number, (arguments, accepted) in enumerate(pairs):
                with self._test(number):
                    value = names["candidate"](*arguments)
                    assert any(_same(value, expected) for expected in accepted)
            exec(compile(self._as_tests(tree, entry_point), "tests.py", "exec"), names)
        except Unsendable as error:
            return {"error": f"its tests pass {error} to the program, which cannot be sent to another sandbox"}
        except BaseException as error:
            if not (program.requests or isinstance(error, _Stop)) or _is_own_import(error):
                return {"error": f"its tests raised {error!r} on their own"}
            whole = False
        if not program.requests:
            return {"error": "its tests never call the program"}
        tests, passed = max(self._count, 1), sum(self._passed.values())
        is_right = whole and not program.abandoned and all(self._passed.values())
        return {"passed": tests if is_right else min(passed, tests - 1), "tests": tests}

    def _namespace(self, tree: ast.Module, entry_point: str | None) -> dict[str, Any]:
        if any(
            getattr(node, "name", None) == "random" or getattr(node, "module", None) == "random"
            for node in ast.walk(tree)
        ):
            __import__("random").seed(0)
        sys.modules["solution"] = _Solution("solution", self._program)
        names = {"__name__": "__main__", "__builtins__": _Names(self._program, _called(tree)), "__test__": self._test}
        return names | {"__entry_point__": Remote(self._program, entry_point or "")}

    def _as_tests(self, tree: ast.Module, entry_point: str | None) -> ast.Module:
        """Each statement with an assertion becomes a test, and `check` and the `test` functions get their call."""
        called = _called(tree)
        for function in [node for node in tree.body if isinstance(node, ast.FunctionDef)]:
            if function.name == "check" and entry_point and len(function.args.args) == 1:
                function.body = [self._guarded(own) if _asserts(own) else own for own in function.body]
                tree.body += [] if "check" in called else ast.parse("check(__entry_point__)").body
            elif function.name.startswith("test") and not function.args.args and function.name not in called:
                tree.body.append(self._guarded(ast.parse(f"{function.name}()").body[0]))
        tree.body = [self._guarded(own) if _asserts(own) else own for own in tree.body]
        return ast.fix_missing_locations(tree)

    def _guarded(self, statement: ast.stmt) -> ast.stmt:
        guard: Any = ast.parse(f"with __test__({self._count}): pass").body[0]
        guard.body, self._count = [statement], self._count + 1
        return guard  # type: ignore[no-any-return]

    @contextmanager
    def _test(self, number: int) -> Iterator[None]:
        before = self._program.abandoned
        try:
            yield
            passed = self._program.abandoned == before
        except BaseException as error:
            if isinstance(error, (Unsendable, _Stop)) or _is_own_import(error):
                raise
            passed = False
        self._passed[number] = passed and self._passed.get(number, True)
        if self._stops_early and not passed:
            raise _Stop


def _called(tree: ast.Module) -> set[str]:
    return {node.func.id for node in ast.walk(tree) if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)}


def _asserts(statement: ast.stmt) -> bool:
    return not isinstance(statement, _DEFINITIONS) and any(isinstance(node, ast.Assert) for node in ast.walk(statement))


def _is_own_import(error: BaseException) -> bool:
    """One that the program raised comes without the module's name."""
    return isinstance(error, ImportError) and error.name is not None


def _same(value: Any, expected: Any) -> bool:
    """As far as JSON, which the expected value was kept in, can tell."""
    if isinstance(expected, list):
        return isinstance(value, (list, tuple)) and len(value) == len(expected) and all(map(_same, value, expected))
    if isinstance(expected, dict):
        own = {str(key): each for key, each in value.items()} if isinstance(value, dict) else None
        return own is not None and own.keys() == expected.keys() and all(_same(own[key], expected[key]) for key in own)
    if isinstance(expected, float) and isinstance(value, (int, float)):
        return math.isclose(value, expected, rel_tol=1e-6, abs_tol=1e-6)
    return type(value) in (type(None), bool, int, float, str) and bool(value == expected)


def main() -> None:
    with os.fdopen(3) as requests, os.fdopen(os.dup(3), "w", buffering=1) as replies:

        def ask(call: str) -> str | None:
            print(json.dumps({"call": call}), file=replies)
            return json.loads(requests.readline())  # type: ignore[no-any-return]

        job = json.loads(requests.readline())
        print(json.dumps(Checker(Program(ask), job.pop("stops_early")).run(**job)), file=replies)
        requests.read()
