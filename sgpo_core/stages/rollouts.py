"""What the model wrote in training. It is stored a few steps at a time, so that it can be read during the run."""

import json
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from time import monotonic
from typing import Any, Self

import polars as pl

from sgpo_core.rl.step import Step
from sgpo_core.stages.shelf import Shelf
from sgpo_core.store.artifact import Manifest
from sgpo_core.store.store import Store

KIND, ROLLOUTS = "rollouts", "rollouts.parquet"
SCHEMA = pl.Schema(
    {
        "step": pl.Int64,
        "problem_id": pl.String,
        "index": pl.Int64,
        "text": pl.String,
        "verdict": pl.String,
        "reward": pl.Float64,
        "answer": pl.String,
        "finished": pl.Boolean,
        "tokens": pl.Int64,
        "score": pl.Float64,
        "functions": pl.String,
    }
)
_SECONDS_BETWEEN_PARTS = 5.0


class RolloutWriter:
    """Compresses and publishes on a thread of its own."""

    def __init__(self, shelf: Shelf, phase: Manifest, groups: int | None, recorded: int) -> None:
        """The steps up to `recorded` have their rollouts already. Any later ones are left from a lost attempt."""
        self._shelf, self._phase, self._groups, self._recorded = shelf, phase, groups, recorded
        self._rows: list[tuple[Any, ...]] = []
        self._thread, self._flushed = ThreadPoolExecutor(1, "rollouts"), -_SECONDS_BETWEEN_PARTS
        self._writing: list[Future[None]] = []
        for key in shelf.store.keys(KIND, f"{phase.key}-"):
            if _first_step(key) > recorded:
                shelf.store.remove(KIND, key)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown()

    def add(self, step: Step) -> None:
        groups = step.sampled[: self._groups] if step.number > self._recorded else []
        for each in (each for group in groups for each in group):
            text, reward = (
                each.episode.transcript if each.episode else each.text,
                each.reward if each.rewarded else None,
            )
            place, grade = (step.number, each.problem.id, each.index), each.grade
            added = {name: own if isinstance(own, float) else None for name, own in each.scores.items()}
            scores = grade.reward if each.judged else None, json.dumps(added)
            self._rows.append(
                (*place, text, str(grade.verdict), reward, grade.answer, each.finished, each.length, *scores)
            )
        if monotonic() - self._flushed >= _SECONDS_BETWEEN_PARTS:
            self.flush()

    def flush(self) -> None:
        """It comes before a checkpoint too, so that no part has steps on both sides of one."""
        while self._writing and self._writing[0].done():
            self._writing.pop(0).result()
        if self._rows:
            self._writing.append(self._thread.submit(self._write, self._rows))
        self._rows, self._flushed = [], monotonic()

    def finish(self) -> None:
        self.flush()
        while self._writing:
            self._writing.pop(0).result()

    def _write(self, rows: list[tuple[Any, ...]]) -> None:
        draft, phase = self._shelf.draft(), self._phase
        pl.DataFrame(rows, SCHEMA, orient="row").write_parquet(draft / ROLLOUTS, compression="zstd")
        key, facts = f"{phase.key}-{rows[0][0]:08}", {"last_step": rows[-1][0]}
        own = Manifest(kind=KIND, key=key, stage=phase.stage, parents=[f"phase/{phase.key}"], facts=facts)
        self._shelf.store.publish(draft, own)


def read_rollouts(store: Store, phase: str, step: int | None = None) -> Iterator[pl.DataFrame]:
    """In order. With a step, only the part that may hold it. A longer run may have added to them."""
    keys = store.keys(KIND, f"{phase.partition('-')[0]}-")
    wanted = keys if step is None else [key for key in keys if _first_step(key) <= step][-1:]
    last = pl.col("step") <= int(phase.partition("-")[2] or 2**62)
    for part in filter(None, (store.find(KIND, key) for key in wanted)):
        rows = pl.read_parquet(part.path / ROLLOUTS, glob=False).filter(last)
        yield pl.concat([pl.DataFrame(schema=SCHEMA), rows], how="diagonal_relaxed").select(SCHEMA.names())


def _first_step(key: str) -> int:
    return int(key.rpartition("-")[2])
