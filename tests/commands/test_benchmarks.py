"""The benchmarks are too slow to run here, but what they import must exist."""

import ast
from pathlib import Path
from pkgutil import resolve_name

import pytest

FOLDER = Path(__file__).parents[2] / "benchmarks"


@pytest.mark.parametrize("script", sorted(str(path.relative_to(FOLDER)) for path in FOLDER.rglob("*.py")))
def test_a_benchmark_imports_only_what_sgpo_has(script):
    for node in ast.walk(ast.parse((FOLDER / script).read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("sgpo"):
            for name in node.names:
                assert resolve_name(f"{node.module}.{name.name}") is not None
