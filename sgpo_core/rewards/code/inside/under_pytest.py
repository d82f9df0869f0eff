"""Has pytest run the tests that need it: those in classes, and those with fixtures or marks."""

from __future__ import annotations

import inspect
import os
from collections.abc import Generator
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import TestCase

import pytest

from sgpo_core.rewards.code.inside.remote import Program, Remote, finished, is_fault_of_tests

_OPTIONS = ["-q", "--tb=no", "--capture=no", "--assert=plain", "--noconftest", "-p", "no:cacheprovider"]


def outcomes(module: ModuleType, called: set[str], program: Program, stops_early: bool) -> list[bool]:
    """Whether each test passed, without those that the tests themselves skip."""
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    for name in ("pytest.ini", "test_program.py"):
        Path(name).touch()
    plugin = _Plugin(module, called, program)
    status = pytest.main([*_OPTIONS, *["-x"] * stops_early, "test_program.py"], [plugin])
    if plugin.fault:
        raise plugin.fault
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED):
        raise pytest.UsageError(f"pytest ended with {status!r}")
    return [bool(passed) for name, passed in plugin.passed.items() if name not in plugin.skipped]


class _Plugin:
    def __init__(self, module: ModuleType, called: set[str], program: Program) -> None:
        self._module, self._called, self._program = module, called, program
        self._requests_before = 0
        self.passed: dict[str, bool | None] = {}
        self.skipped: set[str] = set()
        self.fault: BaseException | None = None

    def pytest_pycollect_makemodule(self, module_path: Path, parent: pytest.Collector) -> pytest.Module:
        collector = pytest.Module.from_parent(parent, path=module_path)
        collector.obj = self._module
        # pytest reads a module's `pytestmark` only when it imports that itself.
        marks = vars(self._module).get("pytestmark", [])
        for mark in marks if isinstance(marks, list) else [marks]:
            collector.add_marker(mark)
        return collector

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makeitem(self, collector: pytest.Collector, name: str, obj: Any) -> Any:
        if isinstance(obj, Remote):
            return []
        if inspect.isfunction(obj) and isinstance(collector, pytest.Module):
            parameters = list(inspect.signature(obj).parameters)
            if parameters == ["candidate"] or (parameters and name in self._called):
                return []
        return None

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self.passed = dict.fromkeys(item.nodeid for item in session.items)

    def pytest_runtest_logstart(self) -> None:
        self._requests_before = self._program.requests

    @pytest.hookimpl(tryfirst=True)
    def pytest_pyfunc_call(self, pyfuncitem: pytest.Function) -> bool:
        """Also runs async tests, which pytest leaves to plugins."""
        wanted = inspect.signature(pyfuncitem.obj).parameters
        arguments = {name: value for name, value in pyfuncitem.funcargs.items() if name in wanted}
        assert finished(pyfuncitem.obj(**arguments)) is not False
        return True

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        """unittest would pass an async method of a plain TestCase without running it."""
        own: Any = item
        is_plain_case = isinstance(own.instance, TestCase) and not hasattr(own.instance, "asyncSetUp")
        if is_plain_case and inspect.iscoroutinefunction(method := own.obj):
            own.obj = lambda: finished(method())
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        report = yield
        if call.excinfo and is_fault_of_tests(call.excinfo.value):
            self.fault = call.excinfo.value
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        # A test that skips itself on seeing the program's result has not been passed.
        if hasattr(report, "wasxfail") or (report.skipped and self._program.requests == self._requests_before):
            self.skipped.add(report.nodeid)
        elif report.when == "call" or not report.passed:
            self.passed[report.nodeid] = report.passed and self.passed.get(report.nodeid) is not False
            self.skipped.discard(report.nodeid)
