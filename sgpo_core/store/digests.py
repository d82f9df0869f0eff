"""The hashes behind keys and file checks. Changing any of them orphans every store."""

import hashlib
import json
from pathlib import Path
from typing import Any

import polars as pl
import xxhash


def digest(value: Any) -> str:
    """Of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()[:24]


def file_digest(path: Path) -> str:
    """XXH3, which keeps up with a disk where SHA-256 does not."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def table_digest(table: pl.DataFrame, *columns: str) -> str:
    """Of the values in these columns, whatever file they were stored in."""
    return digest([table[column].to_list() for column in columns])
