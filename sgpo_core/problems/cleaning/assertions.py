"""Tests that are Python source. Those that would pay any program, or none, are refused."""

import ast
import builtins
import re
import sys
import warnings

from sgpo_core.problems.problem_set import Unusable

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_GIVEN = {"np", "pytest", "unittest", "isclose", "deepcopy"}
# A program and its tests are in two sandboxes. Only arguments, results and the standard streams pass between them.
_FILES = {"tmp_path", "tmpdir", "tmp_path_factory", "tempfile", "shutil", "write_text", "makedirs", "listdir"}
_PROCESS = {
    *("Mock", "MagicMock", "AsyncMock", "mock_open", "create_autospec", "mocker", "setenv", "environ"),
    *("caplog", "assertLogs", "recwarn", "warns", "assertWarns", "catch_warnings"),
}
_PYTHONS = {*dir(builtins), "isclose", "deepcopy"}
_HOOKS = ("test", "_", "setup", "teardown", "asyncsetup", "asyncteardown", "runtest")
_STREAMS = {"sys.stdin", "sys.stdout", "sys.stderr", "builtins.input", "builtins.print"}


def parsed(source: str) -> ast.Module | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def bound_names(tree: ast.AST) -> set[str]:
    """In any scope."""
    names = set()
    for node in ast.walk(tree):
        match node:
            case ast.Name(name, ast.Store()) | ast.arg(name) | ast.ExceptHandler(name=str(name)):
                names.add(name)
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                names.add(name)
            case ast.alias(name, alias):
                names.add(alias or name.partition(".")[0])
    return names


def free_names(tree: ast.AST) -> set[str]:
    """Those that it uses, and that neither it nor Python defines."""
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} - bound_names(tree) - set(dir(builtins))


def programs_names(tree: ast.AST) -> set[str]:
    """Those that tests expect of the program."""
    imports = (node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) and node.module == "solution")
    imported = {own.name for node in imports for own in node.names} - {"*"}
    return (free_names(tree) - _GIVEN - (sys.stdlib_module_names - _called(tree))) | imported


def runnable(source: str, helpers: str, entry_point: str | None) -> str:
    """The tests, such that each assertion reaches the program and can fail it."""
    if (tree := parsed(source)) is None:
        raise Unusable("tests are not valid Python")
    nodes = list(ast.walk(tree))
    words = {getattr(node, field, None) for node in nodes for field in ("id", "attr", "arg")}
    if not entry_point and "check" not in words and any(map(_is_check, tree.body)):
        raise Unusable("tests define check(candidate), but the row has no `entry_point`")
    if not re.search(r"assert|\braises?\b|\bfail\(", source):
        raise Unusable("tests assert nothing")
    if len(assertions := [node for node in nodes if isinstance(node, ast.Assert)]) > 1 and all(
        map(_only_expects_none, assertions)
    ):
        raise Unusable("tests only assert that the result is None, which any empty function passes")
    if any(map(_is_test_class_with_constructor, tree.body)):
        raise Unusable("a class of tests has an `__init__`, so pytest would not run it")
    if any(_is_idle(method, words) for node in nodes if isinstance(node, ast.ClassDef) for method in node.body):
        raise Unusable("a method asserts, but nothing calls it and its name does not begin with `test`")
    given = bound_names(parsed(helpers) or tree)
    unknown = free_names(tree) - given - _GIVEN - {entry_point, "candidate"}
    if any(_leaves_the_verdict_to(unknown, node, entry_point) for node in nodes):
        raise Unusable("tests judge with a helper that they do not define, so the program could judge itself")
    if words & _FILES or any(isinstance(node, ast.Name) and node.id == "open" for node in nodes):
        raise Unusable("tests use files, which the program's sandbox does not share")
    if words & _PROCESS or any(_patched(node) not in (None, *_STREAMS) for node in nodes):
        raise Unusable("tests mock or watch more than the standard streams, which the program's sandbox does not share")
    if tries := [node for node in nodes if isinstance(node, ast.Try)]:
        checks = {node.name for node in nodes if isinstance(node, _FUNCTIONS) and _judges(node)}
        for node in tries:
            _let_failures_through(node, checks)
        source = ast.unparse(tree)
    tested = _tested_builtins(assertions, _PYTHONS - given - bound_names(tree) - {entry_point or ""})
    return "".join(f"from solution import {name}\n" for name in sorted(tested)) + source


def _called(tree: ast.AST) -> set[str]:
    functions = (node.func for node in ast.walk(tree) if isinstance(node, ast.Call))
    return {getattr(own, "id", None) or getattr(own, "attr", "") for own in functions}


def _judges(*nodes: ast.AST) -> bool:
    """Whether a test can fail there."""
    calls_judge = any(re.match(r"assert|(?:fail|raises|exit)$", name) for node in nodes for name in _called(node))
    return calls_judge or any(isinstance(own, ast.Assert | ast.Raise) for node in nodes for own in ast.walk(node))


def _always_fails(statement: ast.stmt) -> bool:
    match statement:
        case ast.Assert(ast.Constant(value)):
            return not value
        case ast.Raise() | ast.Expr(ast.Call(ast.Attribute(attr="fail"))):
            return True
    return False


def _let_failures_through(node: ast.Try, checks: set[str]) -> None:
    """`checks` are the tests' functions that assert."""
    if len(node.body) > 1 and _always_fails(node.body[-1]):
        node.orelse.insert(0, node.body.pop())
    catching = ((own, ast.unparse(own.type) if own.type else "Exception") for own in node.handlers)
    handlers = [own for own, kinds in catching if re.search(r"\b(?:AssertionError|(?:Base)?Exception)\b", kinds)]
    calls_check = any(_called(own) & checks for own in node.body) and not _judges(*node.orelse)
    if not handlers or _judges(*handlers[0].body) or not (calls_check or _judges(*node.body)):
        return
    if _judges(*node.body) and "AssertionError" not in ast.dump(handlers[0].type or ast.Pass()):
        raise Unusable("tests catch every exception around an assertion, so it is unclear whether a program may raise")
    for handler in handlers:
        handler.body = [ast.Raise()]


def _tested_builtins(assertions: list[ast.Assert], pythons: set[str]) -> set[str]:
    """`assert pow(2, 3) == 8` has nothing else of the program, so that `pow` is the program's."""
    named = [(own.test, {node.id for node in ast.walk(own.test) if isinstance(node, ast.Name)}) for own in assertions]
    choices = [called for test, names in named if names <= pythons and (called := names & _called(test))]
    tested = {name for called in choices if len(called) == 1 for name in called}
    if not all(called & tested for called in choices):
        raise Unusable("an assertion calls only Python's own functions, so name the program's in `entry_point`")
    return tested


def needs_pytest(source: str) -> bool:
    """Plain assertions and functions run sooner without it."""
    return any(map(_is_for_pytest, ast.walk(tree))) if (tree := parsed(source)) else False


def _is_for_pytest(node: ast.AST) -> bool:
    match node:
        case ast.Name(name) | ast.alias(name) | ast.ImportFrom(str(name)):
            return name.partition(".")[0] in ("pytest", "unittest")
        case ast.ClassDef():
            return _has_tests(node)
        case ast.FunctionDef(name) | ast.AsyncFunctionDef(name):
            takes_fixtures = [own.arg for own in node.args.args] not in ([], ["candidate"])
            is_special = name.startswith("test") and bool(takes_fixtures or node.decorator_list)
            return is_special or name in ("setup_function", "setup_module")
    return False


def _has_tests(node: ast.ClassDef) -> bool:
    return any(isinstance(own, _FUNCTIONS) and own.name.startswith("test") for own in node.body)


def _is_test_class_with_constructor(node: ast.stmt) -> bool:
    is_plain = isinstance(node, ast.ClassDef) and _has_tests(node) and _judges(node) and not node.bases
    return is_plain and any(getattr(own, "name", "") == "__init__" for own in ast.iter_child_nodes(node))


def _is_idle(method: ast.stmt, words: set[str | None]) -> bool:
    if not isinstance(method, _FUNCTIONS) or method.name in words or method.name.lower().startswith(_HOOKS):
        return False
    needs_nothing = len(method.args.args) <= len(method.args.defaults) + 1 and not method.decorator_list
    return needs_nothing and bool(re.search(r"\bassert", ast.unparse(method)))


def _is_check(node: ast.stmt) -> bool:
    return isinstance(node, _FUNCTIONS) and node.name == "check" and len(node.args.args) == 1


def _only_expects_none(assertion: ast.Assert) -> bool:
    """As LeetCodeDataset's do for a function that works in place."""
    match assertion.test:
        case ast.Compare(ast.Call(ast.Name("candidate")), [ast.Eq()], [ast.Constant(None)]):
            return True
    return False


def _leaves_the_verdict_to(unknown: set[str], node: ast.AST, entry_point: str | None) -> bool:
    match node:
        case ast.Expr(ast.Call(ast.Name(name) | ast.Attribute(ast.Name(name)) as function)):
            return name in unknown and ast.unparse(function).rpartition(".")[2].startswith(("assert", "expect"))
        case ast.Assert(ast.Call(ast.Name(name), [_, _, *_] as arguments)) if entry_point:
            called = {getattr(own.func, "id", None) for own in arguments if isinstance(own, ast.Call)}
            return name in unknown and bool(called & {entry_point, "candidate"})
    return False


def _patched(node: ast.AST) -> str | None:
    """What a call of `patch` or `monkeypatch` replaces."""
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Name | ast.Attribute) and node.args):
        return None
    owner = getattr(node.func, "value", node.func)
    names = [getattr(own, "attr", None) or getattr(own, "id", "") for own in (owner, node.func)]
    if not {"patch", "monkeypatch"} & set(names):
        return None
    match node.args:
        case [ast.Constant(str(target)), *_]:
            return target
        case [ast.Name(module), ast.Constant(str(name)), *_]:
            return f"{module}.{name}"
    return ""
