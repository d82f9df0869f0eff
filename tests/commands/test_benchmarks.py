"""The benchmarks are too slow to run here, but what they import must exist."""

import ast
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name

import pytest

FOLDER = Path(__file__).parents[2] / "benchmarks"


def has(module, name):
    if ".vllm_" in module:  # Only vLLM's environment can import it.
        return name in {
            getattr(own, "name", None) for own in ast.parse(Path(find_spec(module).origin).read_text()).body
        }
    return resolve_name(f"{module}.{name}") is not None


@pytest.mark.parametrize("script", sorted(str(path.relative_to(FOLDER)) for path in FOLDER.rglob("*.py")))
def test_a_benchmark_imports_only_what_sgpo_has(script):
    for node in ast.walk(ast.parse((FOLDER / script).read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("sgpo"):
            assert all(has(node.module, name.name) for name in node.names), node.module
