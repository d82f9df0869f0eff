"""A row's tests, in the shapes that code data sets have."""

import ast
import base64
import builtins
import io
import json
import pickle
import re
import warnings
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn

from sgpo_core.problems.cells import plain_name, structured
from sgpo_core.problems.problem_set import Needs, Unusable

TESTS = (
    *("test", "tests", "testlist", "testcases", "unittests", "testcode", "inputoutput", "publictestcases"),
    *("privatetestcases", "publictests", "privatetests", "generatedtests"),
)
_SETUP = ("testimports", "testsetupcode")
ENTRY_POINTS = ("entrypoint", "fnname", "funcname", "functionname")
REFERENCES = ("reference", "referencesolution", "canonicalsolution", "solution", "code")
_DOCSTRING = re.compile(r'^([ \t]*)[rRuU]?("""|\'\'\').*?\2', re.MULTILINE | re.DOTALL)
_BODY = "    ...\n"
_NO_TESTS = "no tests in `test`, `test_list`, `tests`, `input_output` or `public_test_cases`"


@dataclass(frozen=True)
class Suite:
    assertions: str = ""
    """Python source."""
    calls: tuple[tuple[list[Any], list[Any]], ...] = ()
    """The entry point's arguments, each with the results that count as right."""
    streams: tuple[tuple[str, str], ...] = ()
    """A program's input, each with its expected output."""
    entry_point: str | None = None
    starter: str = ""
    """Source that ends in the entry point's signature. Its docstrings are gone, since they may quote the tests."""
    helpers: str = ""
    """The imports, classes and functions that the row gives both the program and the tests."""
    reference: str = ""

    @cached_property
    def names(self) -> set[str]:
        """Those that the program must define."""
        if self.entry_point or not (tree := parsed(f"{self.helpers}\n{self.assertions}")):
            return {self.entry_point} if self.entry_point else set()
        nodes = list(ast.walk(tree))
        called = {node.func.id for node in nodes if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)}
        return called - {getattr(node, "name", "") for node in nodes} - set(dir(builtins))


def suite_of(columns: Mapping[str, Any]) -> Suite:
    """Raises Unusable, with the reason."""
    row = {plain_name(name): value for name, value in columns.items() if value not in (None, "", [])}
    cells = _test_cells(row)
    entry_point = _entry_point(row, cells)
    if not (tests := [test for cell in cells for test in _tests(cell, entry_point)]):
        raise Unusable(_NO_TESTS)
    sources, pairs = (
        [test for test in tests if isinstance(test, str)],
        tuple(test for test in tests if isinstance(test, tuple)),
    )
    if sources and pairs and not entry_point:
        raise Unusable("tests mix assertions with input and output")
    setup = [_lines(_decoded(row[name])) for name in _SETUP if name in row]
    starter, helpers = _starter_and_helpers(row.get("prompt"), entry_point)
    return Suite(
        assertions=_runnable("\n".join([*setup, *sources]), entry_point) if sources else "",
        calls=pairs if entry_point else (),
        streams=() if entry_point else pairs,
        entry_point=entry_point,
        starter=starter,
        helpers=helpers,
        reference=_reference(row),
    )


def _test_cells(row: dict[str, Any]) -> list[Any]:
    if cells := [_decoded(row[name]) for name in TESTS if name in row]:
        return cells
    verls = row["rewardmodel"].get("ground_truth") if isinstance(row.get("rewardmodel"), dict) else None
    golds = map(_decoded, (verls, row.get("groundtruth"), row.get("answer")))
    return [gold for gold in golds if isinstance(gold, dict | list)][:1]


def _entry_point(row: dict[str, Any], cells: list[Any]) -> str | None:
    tables = [table for table in (row, *cells, structured(row.get("metadata"))) if isinstance(table, dict)]
    named = (value for table in tables for name, value in table.items() if plain_name(name) in ENTRY_POINTS)
    # LeetCode's are written as Solution().name.
    entry_point = next((str(name).strip().rpartition(".")[2] for name in named if name), None)
    if entry_point is not None and not entry_point.isidentifier():
        raise Unusable("entry point is no Python name")
    return entry_point


def _runnable(source: str, entry_point: str | None) -> str:
    """Tests that would not all run, or that check nothing, would pay any program."""
    if (tree := parsed(source)) is None:
        raise Unusable("tests are not valid Python")
    if not entry_point and _only_defines_check(tree):
        raise Unusable("tests define check(candidate), but the row has no `entry_point`")
    if not re.search(r"assert|\braise\b", source):
        raise Unusable("tests assert nothing")
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    for node in tree.body:
        is_class = isinstance(node, ast.ClassDef) and any(
            getattr(own, "name", "").startswith("test") for own in node.body
        )
        is_function = isinstance(node, ast.FunctionDef) and node.name.startswith("test") and node.name not in used
        if is_class or (is_function and isinstance(node, ast.FunctionDef) and node.args.args):
            raise Unusable("tests are in a class or take fixtures, and only plain functions and assertions are run")
    return source


def _reference(row: dict[str, Any]) -> str:
    given = [row[name] for name in REFERENCES if name in row]
    with suppress(Unusable):
        given += listed[:1] if isinstance(listed := _decoded(row.get("solutions")), list) else []
    return next((source for source in given if isinstance(source, str)), "")


def require_suite(columns: Mapping[str, Any], needs: Needs) -> None:
    suite = suite_of(columns)
    if needs.tests == "streams" and not suite.streams:
        raise Unusable("tests call a Python function, and reward.code.run needs inputs and outputs")
    if needs.reference and not suite.reference:
        raise Unusable("no `reference` solution to compare the speed with")


def _tests(value: Any, entry_point: str | None) -> Iterator[str | tuple[Any, Any]]:
    if isinstance(value, str):
        yield from [value] if value.strip() else []
    elif isinstance(value, list):
        yield from (test for own in value for test in _tests(own, entry_point))
    elif isinstance(value, dict):
        given = next((value[name] for name in ("inputs", "input", "stdin") if value.get(name) is not None), None)
        wanted = [value[name] for name in ("outputs", "output", "expected_output", "expected") if name in value]
        if given is None or not wanted:
            raise Unusable("a test lacks its `input` or its `output`")
        if "inputs" not in value and (entry_point or not isinstance(given, list)):
            yield _pair(given, wanted[0], entry_point, may_be_wrapped=False)
        elif not (isinstance(given, list) and isinstance(wanted[0], list) and len(given) == len(wanted[0])):
            raise Unusable("tests have unequal numbers of inputs and outputs")
        else:
            yield from (_pair(*own, entry_point, may_be_wrapped=True) for own in zip(given, wanted[0], strict=True))
    elif value is not None:
        raise Unusable("a test is neither source code nor an input with its output")


def _pair(given: Any, wanted: Any, entry_point: str | None, may_be_wrapped: bool) -> tuple[Any, Any]:
    if not entry_point:
        return _lines(given).removesuffix("\n") + "\n", _lines(wanted)
    if isinstance(given, str):
        # LiveCodeBench writes each argument as a line of JSON.
        try:
            return [json.loads(line) for line in given.strip().split("\n")], [json.loads(wanted)]
        except (ValueError, TypeError):
            raise Unusable("a call's arguments or result are not JSON") from None
    # APPS and TACO put some results in a list of one, and others not.
    inner = wanted if may_be_wrapped and isinstance(wanted, list) and len(wanted) == 1 else []
    return given if isinstance(given, list) else [given], [wanted, *inner]


def _lines(value: Any) -> str:
    return ("\n".join(map(str, value)) if isinstance(value, list) else str(value)).replace("\r\n", "\n")


class _TextOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"{module}.{name} is no text")


def _decoded(value: Any) -> Any:
    """A list or an object that a cell holds as text."""
    if not isinstance(value, str):
        return value
    if re.fullmatch(r"eJ[A-Za-z0-9+/]+=*", value):
        # LiveCodeBench's private tests are JSON, pickled, compressed and in base 64.
        try:
            return json.loads(_TextOnly(io.BytesIO(zlib.decompress(base64.b64decode(value)))).load())
        except (ValueError, TypeError, EOFError, zlib.error, pickle.UnpicklingError):
            raise Unusable("compressed tests are damaged") from None
    if not value.lstrip().startswith(("[", "{")):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        try:
            return ast.literal_eval(value.strip())
        except (ValueError, TypeError, SyntaxError, RecursionError):
            raise Unusable("tests begin as JSON, but cannot be read as that") from None


def parsed(source: str) -> ast.Module | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _only_defines_check(tree: ast.Module) -> bool:
    defined = any(isinstance(node, ast.FunctionDef) and node.name == "check" for node in tree.body)
    return defined and not any(isinstance(node, ast.Name) and node.id == "check" for node in ast.walk(tree))


def _starter_and_helpers(prompt: Any, entry_point: str | None) -> tuple[str, str]:
    """From a prompt that is Python."""
    if not (isinstance(prompt, str) and re.search(r"^(?:def|class|import|from) ", prompt, re.MULTILINE)):
        return "", ""
    source = _DOCSTRING.sub(r"\1...", prompt.replace("\r\n", "\n"))
    source = "\n".join(line for line in source.split("\n") if not line.lstrip().startswith("#"))
    signature = source.rstrip().removesuffix("...").rstrip() + "\n"
    if f"def {entry_point}" in source and parsed(signature + _BODY):
        return signature, signature + _BODY
    return "", source if parsed(source) else ""
