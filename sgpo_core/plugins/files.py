"""The contents of users' files, each read only once while it stays the same."""

import ast
import hashlib
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from sgpo_core.errors import InputError

DATA_FILES = "SGPO_FILES"
"""A module lists the data files that it reads under this name."""
Stamp = str
"""It changes with any write, even one that sets the time back. It is empty where there is no file."""


def stamp(path: str) -> Stamp:
    try:
        status = Path(path).stat()
    except OSError:
        return ""
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


@lru_cache(maxsize=2**16)
def content_digest(path: str, _: Stamp) -> str:
    try:
        with Path(path).open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


def parsed(file: Path) -> ast.Module:
    try:
        return ast.parse(file.read_bytes(), file.name)
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError(f"cannot read {file}: {type(error).__name__}: {error}") from error


def data_patterns(module: Path) -> Iterator[str]:
    if module.suffix != ".py" or DATA_FILES.encode() not in module.read_bytes():
        return
    for node in parsed(module).body:
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            items = node.value.elts if isinstance(node.value, ast.List | ast.Tuple) else [node.value]
            for item in items if ast.unparse(target) == DATA_FILES else ():
                if not (isinstance(item, ast.Constant) and isinstance(item.value, str)):
                    raise InputError(f'{DATA_FILES} in {module} must be written out, as in ["words.txt"]')
                yield item.value


def data_files(module: str, pattern: str) -> list[str]:
    path = Path(module).parent / Path(pattern).expanduser()
    found = [path] if path.exists() else Path(path.anchor).glob(str(path.relative_to(path.anchor)))
    within = (own for each in found for own in (each.rglob("*") if each.is_dir() else [each]))
    if not (files := sorted(str(own) for own in within if own.is_file() and own.parent.name != "__pycache__")):
        raise InputError(f"{DATA_FILES} in {module} names {pattern!r}, and there is no such file beside it")
    return files
