"""A folder of files with a manifest, which is never edited."""

import json
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from sgpo_core.errors import InputError
from sgpo_core.store.digests import digest, file_digest
from sgpo_core.store.files import write_atomically

FORMAT = 2
MANIFEST = "manifest.json"

_LIBRARIES = ("sgpo", "torch", "transformers", "math-verify", "polars", "pyarrow", "vllm", "deepspeed", "peft")


class Damaged(Exception):
    """Names the file that is not as it was written."""


class FileRecord(BaseModel):
    bytes: int
    xxh3: str


class Manifest(BaseModel):
    format: int = FORMAT
    kind: str
    key: str
    stage: str
    settings: dict[str, Any] = Field(default_factory=dict)
    inputs: dict[str, Any] = Field(default_factory=dict)
    """With `settings`, what the key was made from."""
    parents: list[str] = Field(default_factory=list)
    """The artifacts that it was made from, as kind/key."""
    facts: dict[str, Any] = Field(default_factory=dict)
    """Results, token counts, and circumstances that are no part of the key."""
    seconds: float = 0.0
    created: float = 0.0
    libraries: dict[str, str] = Field(default_factory=dict)
    files: dict[str, FileRecord] = Field(default_factory=dict)

    def write(self, folder: Path) -> None:
        content = self.model_dump(mode="json")
        write_atomically(folder / MANIFEST, json.dumps(content | {"digest": digest(content)}, indent=1))


@dataclass(frozen=True)
class Artifact:
    path: Path
    manifest: Manifest

    @classmethod
    def read(cls, path: Path) -> "Artifact":
        """Checks the manifest, but not the files."""
        try:
            content = json.loads((path / MANIFEST).read_bytes())
            if content.pop("digest") != digest(content):
                raise Damaged(f"{path / MANIFEST} was changed")
            refuse_newer(content["format"], path)
            manifest = Manifest.model_validate(content)
        except (FileNotFoundError, IsADirectoryError, ValueError, KeyError, TypeError, AttributeError):
            raise Damaged(f"{path / MANIFEST} is missing or unreadable") from None
        if (manifest.kind, manifest.key) != (path.parent.name, path.name):
            raise Damaged(f"{path / MANIFEST} belongs to {manifest.kind}/{manifest.key}")
        return cls(path, manifest)

    @property
    def name(self) -> str:
        return f"{self.manifest.kind}/{self.manifest.key}"

    @property
    def key(self) -> str:
        return self.manifest.key

    @property
    def facts(self) -> dict[str, Any]:
        return self.manifest.facts

    @property
    def size(self) -> int:
        return sum(record.bytes for record in self.manifest.files.values())

    def verify(self) -> None:
        for name, record in self.manifest.files.items():
            file = self.path / name
            if not file.is_file():
                raise Damaged(f"{file} is missing")
            if file.stat().st_size != record.bytes or file_digest(file) != record.xxh3:
                raise Damaged(f"{file} was changed")


def refuse_newer(found: int, where: Path) -> None:
    if found > FORMAT:
        raise InputError(f"{where} has store format {found}, and this sgpo reads up to {FORMAT}. Upgrade sgpo.")


@cache
def library_versions() -> dict[str, str]:
    versions = {}
    for library in _LIBRARIES:
        with suppress(PackageNotFoundError):
            versions[library] = version(library)
    return versions
