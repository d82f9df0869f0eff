"""A user's own verifier: found and fingerprinted without running it, and loaded only in a worker."""

import ast
import hashlib
import importlib
import importlib.util
import inspect
import json
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from pathlib import Path

from sgpo_core.errors import InputError


@dataclass(frozen=True)
class UserFunction:
    name: str
    file: str
    root: str
    """The folder from which its module, and the modules beside it, are imported."""
    module: str | None
    """None when it was named by its file."""

    @classmethod
    def find(cls, verifier: str) -> "UserFunction":
        source, _, name = verifier.rpartition(":")
        if source.endswith(".py"):
            path = Path(source).expanduser().resolve()
            if not path.is_file():
                raise InputError(f"reward.verifier: there is no file {path}")
            return cls(name, str(path), str(path.parent), None)
        if all(part.isidentifier() for part in source.split(".")):
            for root in _roots(source.partition(".")[0]):
                if file := _module_file(root, source.split(".")):
                    return cls(name, str(file), str(root), source)
        raise InputError(f"reward.verifier: no module {source!r} is installed or in the working folder")

    def digest(self) -> str:
        """Covers its file and the user's own modules which that imports, however indirectly."""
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
                pending.extend(_imported_files(tree, file, root))
        return hashlib.sha256(" ".join(digests.values()).encode()).hexdigest()

    def load(self) -> Callable[[str, str, str], bool]:
        """Runs the user's module. The result takes a completion, a gold and the columns as JSON."""
        function = getattr(self._import(), self.name)
        signature = inspect.signature(function)
        count = next((count for count in (3, 2) if _takes(signature, count)), None)
        if count is None:
            raise TypeError(f"{self.name}{signature} must take (completion, gold) or (completion, gold, columns)")

        def judge(completion: str, gold: str, columns: str) -> bool:
            result = function(*(completion, gold, json.loads(columns))[:count])
            # A forgotten `return` or a partial score must not pass for a verdict.
            if result not in (True, False):
                raise TypeError(f"{self.name} must return True or False (or 1 or 0), not {result!r}")
            return bool(result)

        return judge

    def _import(self) -> object:
        # Cached bytecode is checked by the second, so it would hide a quick edit.
        sys.dont_write_bytecode = True
        if self.root not in sys.path:
            sys.path.insert(0, self.root)
        if self.module:
            return importlib.import_module(self.module)
        loader = SourceFileLoader("sgpo_user_verifier", self.file)
        spec = importlib.util.spec_from_file_location(loader.name, self.file, loader=loader)
        assert spec is not None
        module = sys.modules[loader.name] = importlib.util.module_from_spec(spec)
        loader.exec_module(module)
        return module


def _takes(signature: inspect.Signature, count: int) -> bool:
    try:
        signature.bind(*range(count))
    except TypeError:
        return False
    return True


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
        raise InputError(f"reward.verifier: cannot read {file}: {type(error).__name__}: {error}") from error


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
