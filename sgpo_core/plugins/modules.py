"""Runs a user's module, and tells which of the modules that came with it are the user's own."""

import ast
import importlib
import importlib.util
import os
import sys
import sysconfig
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path

_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()
# These may well be installed from a checkout, and are no part of a user's function for that.
_OURS = {"__main__", "sgpo", "sgpo_core"}
_OURS |= {"torch", "transformers", "transformers_modules", "peft", "vllm", "deepspeed", "ray"}


def run_module(file: str, root: str, module: str | None) -> object:
    # Cached bytecode is checked by the second, so it would hide a quick edit.
    sys.dont_write_bytecode = True
    sys.path[:] = [root, *(folder for folder in sys.path if folder != root)]
    importlib.invalidate_caches()
    if module:
        return importlib.import_module(module)
    loader = SourceFileLoader("sgpo_user_code", file)
    spec = importlib.util.spec_from_file_location(loader.name, file, loader=loader)
    assert spec is not None
    loaded = sys.modules[loader.name] = importlib.util.module_from_spec(spec)
    loader.exec_module(loaded)
    return loaded


def is_installed(file: Path) -> bool:
    return bool({"site-packages", "dist-packages"}.intersection(file.parts)) or file.is_relative_to(_STANDARD_LIBRARY)


def files_of(names: Iterable[str]) -> dict[str, Path]:
    """Of those of these loaded modules that no package installed."""
    # A lazy module would load more if it were asked for an attribute.
    files = {name: getattr(sys.modules.get(name), "__dict__", {}).get("__file__") for name in names}
    found = {name: Path(file) for name, file in files.items() if isinstance(file, str) and "site-packages" not in file}
    return {name: file for name, own in found.items() if not is_installed(file := own.resolve())}


def users_files(names: Iterable[str]) -> dict[str, Path]:
    """Of those of these loaded modules that are the user's own."""
    return {name: file for name, file in files_of(names).items() if name.partition(".")[0] not in _OURS}


def is_source(file: Path, started: int) -> bool:
    """Unlike a module that was written on the fly, since that time in nanoseconds."""
    return file.is_file() and not started < file.stat().st_ctime_ns <= time.time_ns()


def module_file(root: Path, parts: list[str]) -> Path | None:
    base = root.joinpath(*parts)
    return next((file for file in (base / "__init__.py", Path(f"{base}.py")) if file.is_file()), None)


def roots_of(package: str) -> list[Path]:
    """The folders from which a top-level name is imported. Looking it up runs none of its code."""
    with suppress(ImportError, ValueError):
        if (spec := importlib.util.find_spec(package)) and (spec.submodule_search_locations or spec.has_location):
            return [Path(place).parent for place in spec.submodule_search_locations or [str(spec.origin)]]
    return []


def with_their_imports(files: Iterable[Path], package: Path | None = None) -> set[Path]:
    """A function may import more when it is called. An installed `package` counts as the user's own."""
    found, pending = set[Path](), list(files)
    while pending:
        if (file := pending.pop()) not in found:
            found.add(file)
            imported = (own.resolve() for own in _imported_files(file))
            pending += [own for own in imported if not is_installed(own) or (package and own.is_relative_to(package))]
    return found


def _imported_files(file: Path) -> Iterator[Path]:
    try:
        tree = ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            level, names = 0, [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            level, names = node.level, [f"{node.module or ''}.{alias.name}".lstrip(".") for alias in node.names]
        else:
            continue
        for parts in (name.split(".") for name in names if level or name.partition(".")[0] not in _OURS):
            for root in [Path(os.path.normpath(file.joinpath(*[".."] * level)))] if level else roots_of(parts[0]):
                yield from filter(None, (module_file(root, parts[: end + 1]) for end in range(len(parts))))
