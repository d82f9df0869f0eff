"""What the model wrote in training. It is stored a few steps at a time, so that it can be read during the run."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from time import monotonic
from typing import Any, Self

import polars as pl

from sgpo_core.rl.step import Step
from sgpo_core.stages.step_log import ROLLOUTS
from sgpo_core.stages.workspace import Workspace
from sgpo_core.store.artifact import Manifest
from sgpo_core.store.store import Store

KIND = "rollouts"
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
    }
)
_SECONDS_BETWEEN_PARTS = 5.0


class RolloutWriter:
    """Compresses and publishes on a thread of its own."""

    def __init__(self, workspace: Workspace, phase: Manifest, after_step: int) -> None:
        self._workspace, self._phase, self._groups = workspace, phase, workspace.rollout_groups
        self._rows: list[tuple[Any, ...]] = []
        self._thread, self._flushed = ThreadPoolExecutor(1, "rollouts"), -_SECONDS_BETWEEN_PARTS
        self._writing: list[Future[None]] = []
        if workspace.find(phase.kind, phase.key):
            # It only runs again for its state, and its record keeps the first run's steps.
            self._groups = 0
            return
        for key in workspace.store.keys(KIND, f"{phase.key}-"):
            if _first_step(key) > after_step:
                workspace.store.remove(KIND, key)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown()

    def add(self, step: Step) -> None:
        for each in (each for group in step.sampled[: self._groups] for each in group):
            text, reward = (
                each.episode.transcript if each.episode else each.text,
                each.reward if each.rewarded else None,
            )
            place, grade = (step.number, each.problem.id, each.index), each.grade
            self._rows.append((*place, text, str(grade.verdict), reward, grade.answer, each.finished, each.length))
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
        draft, phase = self._workspace.lease.draft(), self._phase
        pl.DataFrame(rows, SCHEMA, orient="row").write_parquet(draft / ROLLOUTS, compression="zstd")
        key, facts = f"{phase.key}-{rows[0][0]:08}", {"last_step": rows[-1][0]}
        own = Manifest(kind=KIND, key=key, stage=phase.stage, parents=[f"phase/{phase.key}"], facts=facts)
        self._workspace.store.publish(draft, own)


def read_rollouts(store: Store, phase: str, step: int | None = None) -> Iterator[pl.DataFrame]:
    """In order. With a step, only the part that may hold it. Without any parts, the few that the phase's record has."""
    keys = store.keys(KIND, f"{phase}-")
    wanted = keys if step is None else [key for key in keys if _first_step(key) <= step][-1:]
    for part in filter(None, [store.find("phase", phase)] if not keys else (store.find(KIND, key) for key in wanted)):
        rows = pl.read_parquet(part.path / ROLLOUTS, glob=False)
        yield pl.concat([pl.DataFrame(schema=SCHEMA), rows], how="diagonal_relaxed")


def _first_step(key: str) -> int:
    return int(key.rpartition("-")[2])
