"""Tests that are Python source. Those that would pay any program, or none, are refused."""

import ast
import builtins
import re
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


def require_runnable(source: str, helpers: str, entry_point: str | None) -> None:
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
    unknown = free_names(tree) - bound_names(parsed(helpers) or tree) - _GIVEN - {entry_point, "candidate"}
    if any(_leaves_the_verdict_to(unknown, node, entry_point) for node in nodes):
        raise Unusable("tests judge with a helper that they do not define, so the program could judge itself")
    if words & _FILES or any(isinstance(node, ast.Name) and node.id == "open" for node in nodes):
        raise Unusable("tests use files, which the program's sandbox does not share")
    if words & _PROCESS or any(_patched(node) not in (None, *_STREAMS) for node in nodes):
        raise Unusable("tests mock or watch more than the standard streams, which the program's sandbox does not share")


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
    is_plain = isinstance(node, ast.ClassDef) and node.name.startswith("Test") and _has_tests(node) and not node.bases
    return is_plain and "__init__" in bound_names(node)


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
