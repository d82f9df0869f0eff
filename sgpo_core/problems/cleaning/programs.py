"""What is particular to the columns of a problem that asks for a program."""

import ast
import re

from sgpo_core.problems.cells import as_text, lookup, plain_name
from sgpo_core.problems.cleaning.assertions import parsed
from sgpo_core.problems.cleaning.suites import ENTRY_POINTS, TESTS
from sgpo_core.problems.columns import Layout
from sgpo_core.problems.formats.rows import Malformed, Values

_IMPORT = re.compile(r"\s*(?:from [\w.]+ )?import ")
_REMARK = re.compile(r"#|\"\"\"|'''")
_DEFINED = re.compile(r"\b(?:def|class) (\w+)")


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


def with_named_tests(values: Values, path: str | None) -> Values:
    """`answer_column` may name the tests, in a row that has them under no usual name."""
    if not path or any(plain_name(name) in TESTS for name in values):
        return values
    return values | {"tests": lookup(values, path)}
