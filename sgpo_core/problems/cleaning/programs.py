"""What is particular to the columns of a problem that asks for a program."""

import ast
import json
import re

import polars as pl

from sgpo_core.problems.cells import as_text, lookup, plain_name
from sgpo_core.problems.cleaning.assertions import parsed
from sgpo_core.problems.cleaning.suites import ENTRY_POINTS, TESTS, Suite, suite_of
from sgpo_core.problems.columns import Layout
from sgpo_core.problems.formats.rows import Malformed, Values

_IMPORT = re.compile(r"\s*(?:from [\w.]+ )?import ")
_REMARK = re.compile(r"#|\"\"\"|'''")
_DEFINED = re.compile(r"\b(?:def|class) (\w+)")
_MOST = 0.9
UNCLEAR_RESULTS = (
    "each result is a list of one item, and the file's rows differ on whether that list is meant, "
    "so give the function's signature with its return type in `starter_code`"
)


def problem_paths(values: Values, layout: Layout) -> tuple[str, ...]:
    """A `prompt` that is Python is the problem in HumanEval, and only what runs before the answer in LeetCode's."""
    path = next((each for each in layout.problem if plain_name(each) == "prompt"), "")
    source = values.get(path)
    if not (isinstance(source, str) and _IMPORT.match(source) and (tree := parsed(source))):
        return layout.problem
    entry_point = next(filter(None, (as_text(lookup(values, name)) for name in ENTRY_POINTS)), "").rpartition(".")[2]
    has_remarks = bool(_REMARK.search(source))
    if entry_point in _DEFINED.findall(source) or (has_remarks and not entry_point):
        return layout.problem
    others = [each for each in (*layout.problem, *layout.spare_problems) if each != path and lookup(values, each)]
    only_imports = all(isinstance(node, ast.Import | ast.ImportFrom) for node in tree.body)
    only_sets_up = not has_remarks and bool(entry_point or only_imports)
    if only_sets_up and others:
        return tuple(each for each in others if each in layout.problem) or (others[0],)
    if only_sets_up or others:
        raise Malformed(f"{path!r} is Python that may set no task. Name the problem's column with data.problem_column.")
    return layout.problem


def with_starter(problem: str, values: Values) -> str:
    """With the row's `starter_code`, if only that names what the tests will call."""
    starter = as_text(lookup(values, "starter_code"))
    if all(re.search(rf"\b{name}\b", problem) for name in _DEFINED.findall(starter)):
        return problem
    return f"{problem}\n\n```python\n{starter}\n```"


def as_programming_tasks(rows: pl.DataFrame, is_column_named: bool) -> tuple[pl.DataFrame, pl.Series]:
    """With the names that the tests call and the reading of their results, and which rows are left unclear."""
    problems, wrapped, quoting = [], [], 0
    for problem, record in rows["problem", "record"].iter_rows():
        suite = suite_of(json.loads(record)["columns"])
        problems.append(_with_names(problem, suite))
        wrapped.append(suite.seems_wrapped)
        quoting += not is_column_named and quotes_its_tests(problem, suite)
    if 2 * quoting > len(rows):
        raise Malformed(
            f"{quoting:,} of {len(rows):,} problems quote all their tests, so a program could pass by copying them. "
            "Name another column in data.problem_column, or name this one there if that is meant."
        )
    seems_wrapped = pl.Series(wrapped, dtype=pl.Boolean).fill_null(False)
    rows = rows.with_columns(problem=pl.Series(problems, dtype=pl.String))
    share = wrapped.count(True) / max(len(wrapped) - wrapped.count(None), 1)
    if 1 - _MOST < share < _MOST:
        return rows, seems_wrapped
    settled = pl.col("record").str.strip_suffix("}") + f', "wraps_results": {json.dumps(share >= _MOST)}}}'
    return rows.with_columns(record=pl.when(seems_wrapped).then(settled).otherwise("record")), seems_wrapped & False


def _with_names(problem: str, suite: Suite) -> str:
    """A plain word, such as `add`, counts as named only where it is written as code."""

    def is_named(name: str) -> bool:
        as_code = rf"(?:\b(?:def|class|named|called) |[`.]){name}\b|\b{name}[(`]"
        return bool(re.search(as_code if name[1:].islower() and name.isalpha() else rf"\b{name}\b", problem))

    if not (names := ", ".join(f"`{name}`" for name in sorted(suite.names) if not is_named(name))):
        return problem
    return f"{problem}\n\nThe tests will use {names}."


def quotes_its_tests(problem: str, suite: Suite) -> bool:
    if suite.streams:
        lines = set(map(_bare, problem.split("\n"))) | {""}
        return all(_bare(line) in lines for pair in suite.streams for text in pair for line in text.split("\n"))
    parts = [part for call in suite.calls for part in (f"({repr(call.arguments)[1:-1]})", repr(call.results[0]))]
    for node in ast.walk(ast.parse(suite.assertions)):
        match node:
            case ast.Assert(ast.Compare(ast.Call(_, [_, *_] as arguments), [ast.Eq()], [expected])):
                parts += [f"({','.join(map(ast.unparse, arguments))})", ast.unparse(expected)]
            case ast.Assert(test):
                parts.append(ast.unparse(test))
    text = _bare(problem)
    return bool(parts) and all(_bare(part) in text for part in parts)


def _bare(text: str) -> str:
    return re.sub(r"""[\s'"]""", "", text)


def with_named_tests(values: Values, path: str | None) -> Values:
    """`answer_column` may name the tests, in a row that has them under no usual name."""
    if not path or any(plain_name(name) in TESTS for name in values):
        return values
    return values | {"tests": lookup(values, path)}
