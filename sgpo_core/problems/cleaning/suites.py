"""A row's tests, in the shapes that code data sets have."""

import ast
import base64
import io
import json
import pickle
import re
import warnings
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from sgpo_core.problems.cells import plain_name
from sgpo_core.problems.problem_set import Needs, Unusable

_TESTS = (
    *("test", "tests", "testlist", "testcases", "unittests", "testcode", "inputoutput", "publictestcases"),
    *("privatetestcases", "publictests", "privatetests", "generatedtests"),
)
_SETUP = ("testimports", "testsetupcode")
_ENTRY_POINTS = ("entrypoint", "fnname", "funcname", "functionname")
_REFERENCES = ("reference", "referencesolution", "canonicalsolution", "solution", "code")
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
    reference: str = ""

    @property
    def helpers(self) -> str:
        """The starter's imports and other functions, as source that runs."""
        return self.starter and self.starter + _BODY


def suite_of(columns: Mapping[str, Any]) -> Suite:
    """Raises Unusable, with the reason."""
    row = {plain_name(name): value for name, value in columns.items() if value not in (None, "", [])}
    if isinstance(row.get("rewardmodel"), dict):
        row.setdefault("groundtruth", row["rewardmodel"].get("ground_truth"))
    found = [_decoded(row[name]) for name in _TESTS if name in row]
    found = found or [
        own for name in ("groundtruth", "answer") if isinstance(own := _decoded(row.get(name)), dict | list)
    ]
    tables = [row, *(own for own in (*found, _decoded(row.get("metadata"))) if isinstance(own, dict))]
    named = (value for table in tables for name, value in table.items() if plain_name(name) in _ENTRY_POINTS)
    entry_point = next((str(name).strip().rpartition(".")[2] for name in named if name), None)
    tests = [test for own in found for test in _tests(own, entry_point)]
    if not tests:
        raise Unusable(_NO_TESTS)
    if entry_point is not None and not entry_point.isidentifier():
        raise Unusable("entry point is no Python name")
    sources, pairs = (
        [own for own in tests if isinstance(own, str)],
        tuple(own for own in tests if isinstance(own, tuple)),
    )
    setup = [_lines(_decoded(row[name])) for name in _SETUP if name in row] if sources else []
    assertions = "\n".join([*setup, *sources])
    if (tree := _parsed(assertions)) is None:
        raise Unusable("tests are not valid Python")
    if not entry_point and _only_defines_check(tree):
        raise Unusable("tests define check(candidate), but the row has no `entry_point`")
    if sources and pairs and not entry_point:
        raise Unusable("tests mix assertions with input and output")
    listed = _decoded(row.get("solutions"))
    reference = next(
        (row[name] for name in _REFERENCES if name in row), listed[0] if isinstance(listed, list) and listed else ""
    )
    own = _starter(row.get("prompt"), entry_point), reference if isinstance(reference, str) else ""
    return Suite(assertions, pairs if entry_point else (), () if entry_point else pairs, entry_point, *own)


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
            raise Unusable("a cell begins as JSON, but is none") from None


def _parsed(source: str) -> ast.Module | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _only_defines_check(tree: ast.Module) -> bool:
    defined = any(isinstance(node, ast.FunctionDef) and node.name == "check" for node in tree.body)
    return defined and not any(isinstance(node, ast.Name) and node.id == "check" for node in ast.walk(tree))


def _starter(prompt: Any, entry_point: str | None) -> str:
    if not (entry_point and isinstance(prompt, str) and f"def {entry_point}" in prompt):
        return ""
    source = _DOCSTRING.sub(r"\1...", prompt.replace("\r\n", "\n"))
    source = "\n".join(line for line in source.split("\n") if not line.lstrip().startswith("#"))
    signature = source.rstrip().removesuffix("...").rstrip() + "\n"
    return signature if _parsed(signature + _BODY) else ""
