"""A row's tests, in the shapes that code data sets have."""

import ast
import base64
import io
import json
import pickle
import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn

from sgpo_core.problems.cells import plain_name
from sgpo_core.problems.cleaning.assertions import needs_pytest, parsed, programs_names, runnable
from sgpo_core.problems.cleaning.io_tests import Call, Pair, calls_of, pairs_in, stream_of
from sgpo_core.problems.problem_set import Needs, Unusable

TESTS = (
    *("test", "tests", "testlist", "testcases", "unittests", "testcode", "inputoutput", "publictestcases"),
    *("privatetestcases", "publictests", "privatetests", "generatedtests", "officialtests"),
)
HOLDERS = ("verifiermetadata", "verificationinfo", "rewardmodel", "extrainfo", "metadata")
"""Columns whose objects may hold the tests."""
_SETUP = ("testimports", "testsetupcode")
ENTRY_POINTS = ("entrypoint", "fnname", "funcname", "functionname")
REFERENCES = ("reference", "referencesolution", "canonicalsolution", "solution", "code")
_STATEMENTS = (
    *("problem", "question", "questioncontent", "prompt", "query", "description", "problemdescription"),
    *("problemstatement", "outputformat"),
)
_OWN_JUDGES = ("generatedchecker", "interactionformat")
_DOCSTRING = re.compile(r'^([ \t]*)[rRuU]?("""|\'\'\').*?\2', re.MULTILINE | re.DOTALL)
_BODY = "    ...\n"
_NO_TESTS = "no tests in `test`, `test_list`, `tests`, `input_output` or a column that data.answer_column names"


@dataclass(frozen=True)
class Suite:
    assertions: str = ""
    """Python source."""
    calls: tuple[Call, ...] = ()
    streams: tuple[tuple[str, str], ...] = ()
    """A program's input, each with its expected output."""
    entry_point: str | None = None
    starter: str = ""
    """Source that ends in the entry point's signature. Its docstrings are gone, since they may quote the tests."""
    helpers: str = ""
    """The imports, classes and functions that the row gives both the program and the tests."""
    reference: str = ""
    statement: str = ""
    """The problem's text, which may allow an output to differ."""
    is_contest: bool = False
    """Whether answers may count on the imports and the deep stack of contest sites."""
    seems_wrapped: bool | None = None
    """Whether each result is a list of one item, in calls of APPS's form whose signature does not say what it means."""

    @cached_property
    def names(self) -> set[str]:
        """Those that the program must define."""
        if self.entry_point or not (tree := parsed(f"{self.helpers}\n{self.assertions}")):
            return {call.function for call in self.calls} | ({self.entry_point} if self.entry_point else set())
        return programs_names(tree)

    @cached_property
    def needs_pytest(self) -> bool:
        return needs_pytest(self.assertions)


def suite_of(columns: Mapping[str, Any], wraps_results: bool | None = None) -> Suite:
    """Raises Unusable, with the reason. `wraps_results` is what the row's file shows of such lists."""
    row = _plain(columns)
    tables = [row, *(_plain(held) for name in HOLDERS if (held := _object(row.get(name))))]
    if any(name in row for name in _OWN_JUDGES) or row.get("inputmode") == "file":
        raise Unusable("the problem needs its own checker, an interactor or files, so outputs cannot be compared")
    cells = _test_cells(tables)
    entry_point = _function_in(*tables, *(_plain(cell) for cell in cells if isinstance(cell, dict)))
    if not (tests := [test for cell in cells for test in _tests(cell, entry_point)]):
        raise Unusable(_NO_TESTS)
    sources = [test for test in tests if isinstance(test, str)]
    # LeetCodeDataset repeats its assertions as text, which loses their types.
    pairs = [test for test in tests if isinstance(test, Pair) and not (sources and test.is_call_as_text)]
    streams, calls = [own for own in pairs if not own.function], [own for own in pairs if own.function]
    if streams and (sources or calls):
        raise Unusable("tests mix assertions or calls with standard input and output")
    entry_point = None if streams else entry_point or (calls[0].function if calls else None)
    starter, helpers = _starter_and_helpers(row.get("prompt"), entry_point)
    setup = [line for name in _SETUP if name in row for line in _tests(_decoded(row[name]), None)]
    assertions = "\n".join(map(str, [*setup, *sources])).replace("\r\n", "\n") if sources else ""
    if assertions:
        assertions = runnable(assertions, helpers, entry_point)
    signature = f"{row.get('startercode', '')}\n{starter}"
    made = calls_of(calls, signature) if calls else ()
    is_open = made and "->" not in signature and all(own.is_apps and not isinstance(own.given, str) for own in calls)
    if is_open and wraps_results is not None:
        made = tuple(call._replace(results=[call.results[0 if wraps_results else -1]]) for call in made)
    return Suite(
        assertions=assertions,
        calls=made,
        streams=tuple(map(stream_of, streams)),
        entry_point=entry_point,
        starter=starter,
        helpers=helpers,
        reference=_reference(row),
        statement="\n".join(row[name] for name in _STATEMENTS if isinstance(row.get(name), str)),
        is_contest=bool(pairs) or "Solution" in f"{signature}{row.get('entrypoint')}",
        seems_wrapped=len(made[0].results) > 1 if is_open else None,
    )


def _plain(table: Mapping[Any, Any]) -> dict[str, Any]:
    return {plain_name(str(name)): value for name, value in table.items() if value not in (None, "", [])}


def _object(cell: Any) -> dict[Any, Any]:
    with suppress(Unusable):
        if isinstance(value := _decoded(cell), dict):
            return value
    return {}


def _test_cells(tables: list[dict[str, Any]]) -> list[Any]:
    """The row's own columns come first, then those within an object, and last a gold."""
    for table in tables:
        if cells := [_decoded(table[name]) for name in TESTS if name in table]:
            return cells
    golds = (table.get(name) for name in ("groundtruth", "answer") for table in reversed(tables))
    for gold in map(_decoded, golds):
        if isinstance(gold, dict | list) or (isinstance(gold, str) and re.search(r"^\s*assert\b", gold, re.MULTILINE)):
            return [gold]
    return []


def _function_in(*tables: dict[str, Any]) -> str | None:
    named = (table[name] for table in tables for name in ENTRY_POINTS if name in table)
    # LeetCode's are written as Solution().name.
    function = next((str(name).strip().rpartition(".")[2] for name in named), None)
    if function is not None and not function.isidentifier():
        raise Unusable("entry point is no Python name")
    return function


def _tests(value: Any, entry_point: str | None) -> Iterator[str | Pair]:
    if isinstance(value, str):
        yield from [value] if value.strip() else []
    elif isinstance(value, list):
        yield from (test for own in value for test in _tests(own, entry_point))
    elif isinstance(value, dict):
        table = _plain(value)
        function = _function_in(table, _plain(_object(table.get("metadata"))))
        if inner := [_decoded(table[name]) for name in TESTS if name in table]:
            yield from _tests(inner, function or entry_point)
        else:
            yield from pairs_in(value, function, entry_point)
    elif value is not None:
        raise Unusable("a test is neither source code nor an input with its output")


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
