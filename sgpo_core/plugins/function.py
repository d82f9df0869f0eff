"""A user's function or class, as a run found it."""

import hashlib
import json
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from sgpo_core.errors import InputError
from sgpo_core.plugins.files import DATA_FILES, content_digest, data_files, data_patterns, parsed, stamp
from sgpo_core.plugins.modules import (
    is_installed,
    is_source,
    module_file,
    roots_of,
    run_module,
    users_files,
    with_their_imports,
)
from sgpo_core.plugins.probe import modules_of

PICKLE = "function.pickle"
"""It holds the code of a function that was given as an object."""
_LOADED: set[str] = set()
"""The users' modules that this process has loaded, by their files."""


@dataclass(frozen=True)
class UserFunction:
    name: str
    file: str
    root: str
    """The folder from which its module, and the modules beside it, are imported."""
    module: str | None
    """None when it was named by its file."""
    digest: str
    """Of its file, of the user's own modules that it loads, and of their data files, wherever they all are."""
    files: Mapping[str, Sequence[str]] = field(compare=False, repr=False)
    """Each of those, with its stamp and the digest of its content."""
    patterns: Sequence[Sequence[str]] = field(compare=False, repr=False)
    """Each pattern of data files, after the module that names it."""

    @classmethod
    def find(cls, named: str, setting: str) -> "UserFunction":
        source, _, name = named.rpartition(":")
        try:
            file, root, module = _locate(source)
            parsed(file)
            modules = _modules(file, root, module)
            patterns = [(own, pattern) for own in modules for pattern in data_patterns(Path(own))]
            data = [own for pattern in patterns for own in data_files(*pattern)]
            files = {path: (now := stamp(path), content_digest(path, now)) for path in (*modules, *data)}
        except InputError as error:
            raise InputError(f"{setting}: {error}") from None
        # The other files count with their names, by which the code finds them.
        others = sorted(f"{Path(path).name}={own}" for path, (_, own) in files.items() if path != str(file))
        digest = hashlib.sha256(repr([files[str(file)][1], *others]).encode()).hexdigest()
        return cls(name, str(file), str(root), module, digest, files, patterns)

    @cached_property
    def words(self) -> set[str]:
        """Those of its modules' source, each also without a plural's s."""
        sources = (Path(path).read_bytes() for path in self.files if path.endswith((".py", PICKLE)))
        found = {word.decode() for source in sources for word in re.findall(rb"\w+", source)}
        return found | {word.removesuffix("s") for word in found}

    def is_unchanged(self) -> bool:
        """A file is read again only if it has been written to."""
        try:
            return all(own in self.files for pattern in self.patterns for own in data_files(*pattern)) and all(
                (now := stamp(path)) == then or content_digest(path, now) == digest
                for path, (then, digest) in self.files.items()
            )
        except InputError:
            return False

    def load(self) -> Any:
        return getattr(self.load_module(), self.name)

    def load_module(self) -> object:
        """Runs the user's module."""
        if self.is_unchanged():
            # A process that outlives a run may hold an earlier version of the user's modules, or others of their names.
            _LOADED.update(self.files)
            loaded = users_files(list(sys.modules))
            # A package with compiled parts cannot be loaded twice.
            compiled = {name.partition(".")[0] for name, file in loaded.items() if file.suffix != ".py"}
            for name, file in loaded.items():
                if str(file) in _LOADED and name.partition(".")[0] not in compiled:
                    del sys.modules[name]
            module = run_module(self.file, self.root, self.module)
            if self.is_unchanged():
                return module
        raise RuntimeError("its source changed during the run")

    def how_to_add(self, data: Sequence[str]) -> str:
        """For data files that it reads, and that are not in its digest."""
        file = Path(self.file)
        names = [own.relative_to(file.parent) if own.is_relative_to(file.parent) else own for own in map(Path, data)]
        listed = [*(pattern for module, pattern in self.patterns if module == self.file), *map(str, names)]
        remedy = f"Put `{DATA_FILES} = {json.dumps(listed, ensure_ascii=False)}` at the top of {file}."
        if self._is_pickled:
            remedy = "Read them into a variable outside the function, whose value is then in the key."
        return f"{self.name} read {', '.join(data)}. No cache key has that, so an edit would go unseen. {remedy}"

    def require_known(self, modules: Iterable[str], started: int) -> None:
        """A module that is found only in mid-call is not in the digest, so an edit of it would go unseen."""
        for file in () if is_installed(Path(self.file)) else users_files(modules).values():
            if is_source(file, started) and file not in {Path(own).resolve() for own in self.files}:
                remedy = f"at the top of {Path(self.file).name}, or list it in {DATA_FILES}"
                raise RuntimeError(
                    f"it loaded {file}, which could not be known before it was called. Import that "
                    + ("outside the function" if self._is_pickled else remedy)
                )

    @property
    def _is_pickled(self) -> bool:
        return Path(self.file).with_name(PICKLE).exists()


def _locate(source: str) -> tuple[Path, Path, str | None]:
    """Its file, the folder that it is imported from, and its name as a module."""
    if source.endswith(".py"):
        if not (path := Path(source).expanduser().resolve()).is_file():
            raise InputError(f"there is no file {path}")
        return path, path.parent, None
    if all(map(str.isidentifier, parts := source.split("."))):
        for root in (Path.cwd(), *roots_of(parts[0])):
            if file := module_file(root, parts):
                return file.resolve(), root, source
    raise InputError(f"no module {source!r} is installed or in the working folder")


def _modules(file: Path, root: Path, module: str | None) -> list[str]:
    if module and is_installed(file):
        # Its neighbours are other people's libraries, so there is nothing to find out by running it.
        return sorted(map(str, with_their_imports([file], root.resolve() / module.partition(".")[0])))
    return modules_of(str(file), str(root), module)
