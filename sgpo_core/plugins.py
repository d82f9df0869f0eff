"""A user's `file.py:name`: found and identified without running it, and loaded only if it is still the same."""

import ast
import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

from sgpo_core.errors import InputError

_DATA_FILES = "SGPO_FILES"
"""A module lists the data files that it reads under this name."""
_USERS_FILES: set[str] = set()
"""Those that this process has loaded."""


@dataclass(frozen=True)
class UserFunction:
    name: str
    file: str
    root: str
    """The folder from which its module, and the modules beside it, are imported."""
    module: str | None
    """None when it was named by its file."""
    digest: str = ""
    """Of its file and the user's own modules which that imports, however indirectly, and of their data files."""

    @classmethod
    def find(cls, named: str, setting: str) -> "UserFunction":
        try:
            function = cls._locate(*named.rpartition(":")[::2])
            return replace(function, digest=function._digest())
        except InputError as error:
            raise InputError(f"{setting}: {error}") from None

    def is_unchanged(self) -> bool:
        return self._digest() == self.digest

    def load(self) -> Any:
        return getattr(self.load_module(), self.name)

    def load_module(self) -> object:
        """Runs the user's module."""
        if self.is_unchanged():
            module = self._import()
            if self.is_unchanged():
                return module
        raise RuntimeError("its source changed during the run")

    @classmethod
    def _locate(cls, source: str, name: str) -> "UserFunction":
        if source.endswith(".py"):
            path = Path(source).expanduser().resolve()
            if not path.is_file():
                raise InputError(f"there is no file {path}")
            return cls(name, str(path), str(path.parent), None)
        if all(part.isidentifier() for part in source.split(".")):
            for root in _roots(source.partition(".")[0]):
                if file := _module_file(root, source.split(".")):
                    return cls(name, str(file), str(root), source)
        raise InputError(f"no module {source!r} is installed or in the working folder")

    def _digest(self) -> str:
        return hashlib.sha256(" ".join(self._file_digests().values()).encode()).hexdigest()

    def _file_digests(self) -> dict[Path, str]:
        root = Path(self.root)
        # In a folder of installed packages, the neighbours are other people's libraries.
        installed = self.module is not None and root.name in ("site-packages", "dist-packages")
        own = root / Path(self.file).relative_to(root).parts[0] if installed else root
        digests: dict[Path, str] = {}
        pending = [Path(self.file)]
        while pending:
            file = pending.pop()
            if file not in digests and file.is_relative_to(own):
                source, tree = _read(file)
                digests[file] = hashlib.sha256(source).hexdigest()
                digests |= {data: _data_digest(data, file) for data in _data_files(tree, file)}
                pending.extend(_imported_files(tree, file, root))
        return digests

    def _import(self) -> object:
        # Cached bytecode is checked by the second, so it would hide a quick edit.
        sys.dont_write_bytecode = True
        sys.path[:] = [self.root, *(folder for folder in sys.path if folder != self.root)]
        # A process that outlives a run may hold an earlier version of the user's modules, or others of their names.
        _USERS_FILES.update(map(str, self._file_digests()))
        for name, loaded in list(sys.modules.items()):
            if name != "__main__" and getattr(loaded, "__dict__", {}).get("__file__") in _USERS_FILES:
                del sys.modules[name]
        if self.module:
            return importlib.import_module(self.module)
        loader = SourceFileLoader("sgpo_user_code", self.file)
        spec = importlib.util.spec_from_file_location(loader.name, self.file, loader=loader)
        assert spec is not None
        module = sys.modules[loader.name] = importlib.util.module_from_spec(spec)
        loader.exec_module(module)
        return module


def _roots(package: str) -> Iterator[Path]:
    yield Path.cwd()
    # Looking up a top-level name runs none of its code. A dotted name would import its parents.
    spec = importlib.util.find_spec(package) if package != "__main__" else None
    if spec is not None:
        yield from (Path(place).parent for place in spec.submodule_search_locations or [spec.origin or ""])


def _module_file(root: Path, parts: list[str]) -> Path | None:
    base = root.joinpath(*parts)
    return next((file for file in (base / "__init__.py", Path(f"{base}.py")) if file.is_file()), None)


def _read(file: Path) -> tuple[bytes, ast.Module]:
    try:
        source = file.read_bytes()
        return source, ast.parse(source, file.name)
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError(f"cannot read {file}: {type(error).__name__}: {error}") from error


def _data_files(tree: ast.Module, file: Path) -> Iterator[Path]:
    for node in tree.body:
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            for pattern in _patterns(node.value, file) if ast.unparse(target) == _DATA_FILES else ():
                path = file.parent / Path(pattern).expanduser()
                found = [path] if path.exists() else Path(path.anchor).glob(str(path.relative_to(path.anchor)))
                within = (own for each in found for own in (each.rglob("*") if each.is_dir() else [each]))
                if not (files := sorted(filter(Path.is_file, within))):
                    raise InputError(f"{_DATA_FILES} in {file} names {pattern!r}, and there is no such file beside it")
                yield from files


def _patterns(value: ast.expr, file: Path) -> list[str]:
    items = value.elts if isinstance(value, ast.List | ast.Tuple) else [value]
    texts = [item.value for item in items if isinstance(item, ast.Constant) and isinstance(item.value, str)]
    if len(texts) < len(items):
        raise InputError(f'{_DATA_FILES} in {file} must be written out, as in ["words.txt"], since it is read, not run')
    return texts


def _data_digest(data: Path, module: Path) -> str:
    """With its name, since a function may look a file up by that."""
    try:
        with data.open("rb") as stream:
            return f"{data.name}={hashlib.file_digest(stream, 'sha256').hexdigest()}"
    except OSError as error:
        raise InputError(f"cannot read {data}, which {module} names: {error.strerror}") from error


def _imported_files(tree: ast.Module, file: Path, root: Path) -> Iterator[Path]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            base, names = root, [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = file.parents[min(node.level, len(file.parents)) - 1] if node.level else root
            names = [f"{node.module or ''}.{alias.name}".lstrip(".") for alias in node.names]
        else:
            continue
        for parts in (name.split(".") for name in names):
            yield from filter(None, (_module_file(base, parts[: end + 1]) for end in range(len(parts))))
