"""A judge's scores by the digest of what it was asked. Each run appends to a file of its own, so none needs a lock."""

import json
from pathlib import Path
from uuid import uuid4


class VerdictCache:
    def __init__(self, folder: Path | None) -> None:
        """With no folder they stay in memory."""
        self._file = folder and folder / f"{uuid4().hex}.jsonl"
        self._scores: dict[str, float] = {}
        for file in sorted(folder.glob("*.jsonl")) if folder else ():
            # A run that was killed may have left its last line unfinished.
            self._scores |= dict(map(json.loads, file.read_bytes().split(b"\n")[:-1]))

    def get(self, key: str) -> float | None:
        return self._scores.get(key)

    def add(self, key: str, score: float) -> None:
        self._scores[key] = score
        if self._file:
            self._file.parent.mkdir(parents=True, exist_ok=True)
            with self._file.open("a", encoding="utf-8") as lines:
                print(json.dumps([key, score]), file=lines)
