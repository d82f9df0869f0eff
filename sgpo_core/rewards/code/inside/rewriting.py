"""Rewrites a row's tests, so that all of them run, each is counted, and none can be talked into passing."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator
from typing import Any

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_DEFINITIONS = (*_FUNCTIONS, ast.ClassDef)


def called_names(tree: ast.AST) -> set[str]:
    functions = (node.func for node in ast.walk(tree) if isinstance(node, ast.Call))
    return {getattr(own, "id", None) or getattr(own, "attr", "") for own in functions}


def source_of_class(tree: ast.Module, name: str) -> list[str]:
    """The statements that define one of the tests' classes, so that the program can use an argument's methods."""
    classes = {node.name: node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)}
    if not (own := classes.get(name)) or any(getattr(node, "name", "").startswith("test") for node in own.body):
        return []
    imports = [node for node in tree.body if isinstance(node, (ast.Import, ast.ImportFrom))]
    bases = [classes[base.id] for base in own.bases if isinstance(base, ast.Name) and base.id in classes]
    return [ast.unparse(node) for node in (*imports, *bases, own)]


def rewritten(tree: ast.Module, known: set[str], with_pytest: bool, next_test: Callable[[], int]) -> ast.Module:
    """`known` are the names that the tests get from elsewhere than the program. The calls added are the checker's."""
    _Repairs().visit(tree)
    _keep_arguments_from_oracles(tree, known)
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}

    def guarded(statement: ast.stmt) -> ast.stmt:
        if not _asserts(statement):
            return statement
        guard: Any = ast.parse(f"with __guard__({next_test()}): pass").body[0]
        guard.body = [statement]
        return guard  # type: ignore[no-any-return]

    outer = [node for node in _in_scope(tree) if isinstance(node, _FUNCTIONS)]
    for node in outer:
        if _is_check(node, used) and "candidate" in known:
            node.body = [guarded(own) for own in node.body]
            node.decorator_list.append(_expression("__check__"))
        elif _is_test(node, used) and not (with_pytest and node.name.startswith("test")):
            node.decorator_list.append(_expression(f"__test_function__({next_test()})"))
    for function in [node for node in ast.walk(tree) if isinstance(node, _FUNCTIONS)]:
        for inner in _in_scope(function):
            if isinstance(inner, _FUNCTIONS) and inner.name not in used and _is_test(inner, used):
                inner.decorator_list.append(_expression(f"__test_function__({next_test()})"))
    if with_pytest:
        _mark_test_classes(tree, used)
    for scope in (node for node in ast.walk(tree) if with_pytest and isinstance(node, (ast.Module, ast.ClassDef))):
        _rename_hidden_tests(scope)
    tree.body = [guarded(own) for own in tree.body]
    return ast.fix_missing_locations(tree)


class _Repairs(ast.NodeTransformer):
    def visit_Assert(self, node: ast.Assert) -> ast.stmt:
        # `assert (condition, "message")` is always true, and `assert True` would count as a test that was passed.
        if isinstance(node.test, ast.Tuple) and len(node.test.elts) == 2:
            node.test = node.test.elts[0]
        return ast.Pass() if isinstance(node.test, ast.Constant) and node.test.value else node

    def visit_Expr(self, node: ast.Expr) -> ast.stmt:
        calls = (own.func for own in ast.walk(node) if isinstance(own, ast.Call))
        starts_runner = any(ast.unparse(own) in ("unittest.main", "pytest.main") for own in calls)
        return ast.Pass() if starts_runner else node


def _expression(source: str) -> ast.expr:
    return ast.parse(source, mode="eval").body


def _in_scope(node: ast.AST) -> Iterator[ast.AST]:
    """All within it, but nothing within a definition."""
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, (*_DEFINITIONS, ast.expr)):
            yield from _in_scope(child)


def _asserts(statement: ast.stmt) -> bool:
    nodes = () if isinstance(statement, _DEFINITIONS) else (statement, *_in_scope(statement))
    return any(isinstance(node, ast.Assert) for node in nodes)


def _is_check(function: Any, used: set[str]) -> bool:
    parameters = [own.arg for own in function.args.args]
    is_left_to_us = function.name.startswith("test") or function.name not in used
    return (function.name == "check" and len(parameters) == 1) or (is_left_to_us and parameters == ["candidate"])


def _is_test(function: Any, used: set[str]) -> bool:
    """By its name, or because it asserts and nothing calls it, as a `main` whose call was cut off."""
    is_uncalled, parameters = function.name not in used, function.args
    needs_arguments = len(parameters.args) > len(parameters.defaults) * is_uncalled or None in parameters.kw_defaults
    if needs_arguments or function.decorator_list or function.name.startswith(("_", "setup", "teardown")):
        return False
    return bool(function.name.startswith("test")) or (is_uncalled and _mentions_assertions(function))


def _mentions_assertions(node: ast.AST) -> bool:
    """Also those of unittest, NumPy and the tests' own helpers."""
    calls_one = any(name.startswith(("assert", "raises")) for name in called_names(node))
    return calls_one or any(isinstance(own, ast.Assert) for own in ast.walk(node))


def _mark_test_classes(tree: ast.Module, used: set[str]) -> None:
    """pytest would only look into those whose name begins with Test. A base's tests run in its subclasses."""
    classes = [node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
    bases = {ast.unparse(base) for node in classes for base in node.bases}
    for node in classes:
        tests = [own for own in node.body if isinstance(own, _FUNCTIONS) and own.name.startswith("test")]
        if node.name not in used or (node.name not in bases and any(map(_mentions_assertions, tests))):
            node.body[:0] = ast.parse("__test__ = True").body


def _rename_hidden_tests(scope: ast.Module | ast.ClassDef) -> None:
    """pytest would only see the last of each name."""
    seen = set()
    for place, node in enumerate(reversed(scope.body)):
        if isinstance(node, _DEFINITIONS) and node.name.lower().startswith("test"):
            node.name += f"_{place}" * (node.name in seen)
            seen.add(node.name)


def _keep_arguments_from_oracles(tree: ast.Module, known: set[str]) -> None:
    """In `f(x) == sum(x)`, a program could empty `x`. So what a result is held against gets `x` as it was given."""
    nodes = list(ast.walk(tree))
    helpers = {node.name for node in nodes if isinstance(node, _DEFINITIONS)}
    results = _programs_functions(nodes) - known - helpers | {"candidate", "solution"}
    assigned: dict[str, list[ast.expr]] = {}
    for assignment in sorted((node for node in nodes if isinstance(node, ast.Assign)), key=lambda own: own.lineno):
        for name in set().union(*map(_names, assignment.targets)):
            assigned.setdefault(name, []).append(assignment.value)
            if _names(assignment.value) & results:
                results.add(name)
    oracles: list[ast.expr] = []
    for node in nodes:
        sides = _sides(node, results)
        if len(others := [side for side in sides if not _names(side) & results]) < len(sides):
            oracles += [*others, *(value for side in others for value in assigned.get(getattr(side, "id", ""), ()))]
            if isinstance(node, ast.Call) and getattr(node.func, "id", "") in helpers:
                node.args = [_as_given(side) if side in others else side for side in sides]
    for node in {node for oracle in oracles for node in ast.walk(oracle)}:
        # A function that works in place often returns the new length.
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") not in ("len", "__given__"):
            node.args = list(map(_as_given, node.args))
        elif isinstance(node, ast.comprehension):
            node.iter = _as_given(node.iter)


def _programs_functions(nodes: list[ast.AST]) -> set[str]:
    """Those that are called, and not imported from elsewhere."""
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module != "solution"]
    called = {node.func.id for node in nodes if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)}
    return called - {own.asname or own.name for node in imports for own in node.names}


def _sides(node: ast.AST, results: set[str]) -> list[ast.expr]:
    """The values that it holds against each other."""
    if isinstance(node, ast.Compare):
        return [node.left, *node.comparators]
    if isinstance(node, ast.BinOp):
        return [node.left, node.right]
    return node.args if isinstance(node, ast.Call) and not _names(node.func) & results else []


def _names(expression: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(expression) if isinstance(node, ast.Name)}


def _as_given(node: ast.expr) -> ast.expr:
    return _expression(f"__given__({node.id})") if isinstance(node, ast.Name) else node
