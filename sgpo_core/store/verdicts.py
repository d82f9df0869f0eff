"""A judge's scores by the digest of what it was asked. Each run appends to a file of its own, so none needs a lock."""

import json
import re
from pathlib import Path
from uuid import uuid4

from sgpo_core.store.ownership import entries

JUDGE, VERDICTS = re.compile(r"[0-9a-f]{16,64}"), re.compile(r"[0-9a-f]{32}\.jsonl")


def judges(root: Path) -> list[Path]:
    return entries(root / "verdicts", JUDGE)


class VerdictCache:
    def __init__(self, folder: Path | None) -> None:
        """With no folder they stay in memory. The judge is asked again for what a damaged line held."""
        self._file = folder and folder / f"{uuid4().hex}.jsonl"
        files = sorted(folder.glob("*.jsonl")) if folder else ()
        self._scores = dict(verdict for file in files for verdict in _verdicts(file) if verdict)

    def get(self, key: str) -> float | None:
        return self._scores.get(key)

    def add(self, key: str, score: float) -> None:
        self._scores[key] = score
        if self._file:
            self._file.parent.mkdir(parents=True, exist_ok=True)
            with self._file.open("a", encoding="utf-8") as lines:
                print(json.dumps([key, score]), file=lines)


def damaged_lines(file: Path) -> int:
    """A last line that a killed run left unfinished is one of them."""
    return _verdicts(file).count(None)


def _verdicts(file: Path) -> list[tuple[str, float] | None]:
    return [_verdict(line) for line in file.read_bytes().splitlines() if line.strip()]


def _verdict(line: bytes) -> tuple[str, float] | None:
    try:
        key, score = json.loads(line)
    except (ValueError, TypeError, RecursionError):
        return None
    return (key, score) if isinstance(key, str) and isinstance(score, float) and 0 <= score <= 1 else None
