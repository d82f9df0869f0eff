"""Shards of samples: their files, their writer, and how they are found again."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from sgpo_core.cost.work import Work
from sgpo_core.rewards.grade import Failure, Grade, Verdict
from sgpo_core.rl.trajectory import Trajectory
from sgpo_core.stages.made import Made
from sgpo_core.stages.shelf import Shelf
from sgpo_core.stages.subset import Subset
from sgpo_core.store.artifact import Artifact

SAMPLES, ROW_GROUP = "samples.parquet", 512
_SCHEMA = pa.schema(
    {
        "prompt_key": pa.string(),
        "problem_id": pa.string(),
        "index": pa.int32(),
        "text": pa.string(),
        "finished": pa.bool_(),
        "tokens": pa.int64(),
        "prompt_tokens": pa.int64(),
        "token_ids": pa.list_(pa.int32()),
        # Only episodes fill these.
        "mask": pa.list_(pa.bool_()),
        "starts": pa.list_(pa.int32()),
        "episode": pa.string(),
    }
)


@dataclass(frozen=True)
class Shards:
    """Each wanted prompt's samples are those of the first shard that has any."""

    shards: Sequence[Artifact]
    wanted: set[str]

    @classmethod
    def covering(cls, shelf: Shelf, family: str, prompt_keys: Iterable[str]) -> "Shards":
        """A shard that mends others comes before them, and otherwise the oldest comes first."""
        stored = list(shelf.store.listing("shard", prefix=family))
        stored.sort(key=lambda own: -own.manifest.created if own.facts["mends"] else own.manifest.created)
        wanted, used = set(prompt_keys), []
        left = set(wanted)
        for shard in stored:
            if not left.isdisjoint(shard.facts["prompt_keys"]) and shelf.find("shard", shard.key):
                used.append(shard)
                left.difference_update(shard.facts["prompt_keys"])
        return cls(used, wanted)

    @classmethod
    def of(cls, samples: Made, prompt_keys: Iterable[str]) -> "Shards":
        """Those that a stage of samples names, which were checked when it was found."""
        folder = samples.path.parents[1] / "shard"
        return cls([Artifact.read(folder / key) for key in samples.facts["shards"]], set(prompt_keys))

    @property
    def keys(self) -> list[str]:
        return [shard.key for shard in self.shards]

    @cached_property
    def missing(self) -> set[str]:
        return self.wanted.difference(*(shard.facts["prompt_keys"] for shard in self.shards))

    @cached_property
    def failed(self) -> dict[str, list[int]]:
        """The indices of the episodes that failed, by their prompts' keys."""
        return {key: own for shard, keys in self._shares() for key, own in shard.facts["failed"].items() if key in keys}

    @property
    def failures(self) -> int:
        return sum(map(len, self.failed.values()))

    def read(self, *columns: str) -> Iterator[tuple[Artifact, pl.DataFrame]]:
        """A few hundred samples at a time and in no order, each part with its shard."""
        read = list({"prompt_key", *columns})
        for shard, keys in self._shares():
            with pq.ParquetFile(shard.path / SAMPLES) as file:
                for batch in file.iter_batches(ROW_GROUP, columns=read, use_threads=False):
                    # Built straight from a batch, each column would keep the whole batch's text alive.
                    part = pl.DataFrame(pl.from_arrow(batch))
                    yield shard, part.filter(pl.col("prompt_key").is_in(keys)).select(columns)

    def _shares(self) -> Iterator[tuple[Artifact, set[str]]]:
        left = set(self.wanted)
        for shard in self.shards:
            if keys := left.intersection(shard.facts["prompt_keys"]):
                left -= keys
                yield shard, keys


class ShardWriter:
    """It writes trajectories as they come, so that memory does not grow with them."""

    def __init__(
        self, problems: Subset, rows: pl.DataFrame, samples: int, draft: Callable[[], Path], earlier: Shards | None
    ) -> None:
        """With `earlier` shards, it draws only their failed episodes again, and copies the rest."""
        self.problems, self._samples, self._draft, self._earlier = problems, samples, draft, earlier
        self._keys: dict[str, str] = dict(rows.select("problem_id", "prompt_key").rows())
        self.indices = {own: earlier.failed[key] if earlier else range(samples) for own, key in self._keys.items()}
        self.lacking, self.seconds = sum(map(len, self.indices.values())), 0.0
        self.rejected = Work()
        self.grades: dict[tuple[str, int], Grade] = {}
        self._failed: dict[str, list[int]] = defaultdict(list)
        self._unwritten: list[dict[str, Any]] = []

    def __len__(self) -> int:
        return len(self._keys)

    @cached_property
    def folder(self) -> Path:
        return self._draft()

    def add(self, trajectory: Trajectory, seconds: float) -> None:
        problem = trajectory.problem
        key, index = self._keys[problem.id], self.indices[problem.id][trajectory.index]
        self.grades[problem.id, index] = trajectory.grade
        self.lacking, self.seconds = self.lacking - 1, self.seconds + seconds
        self.rejected += trajectory.drafted.rejected
        row = {"prompt_key": key, "problem_id": problem.id, "index": index, "prompt_tokens": len(problem.prompt)}
        row |= {"text": trajectory.text, "finished": trajectory.finished, "tokens": trajectory.length}
        self._unwritten.append(row | {"token_ids": trajectory.tokens})
        if episode := trajectory.episode:
            self._unwritten[-1] |= {"mask": trajectory.mask, "starts": trajectory.starts, "episode": episode.dump()}
            if isinstance(episode.outcome, Failure):
                self._failed[key].append(index)
        if not self.lacking:
            self._unwritten += self._copied()
        if not self.lacking or len(self._unwritten) == ROW_GROUP:
            self._file.write_table(pa.Table.from_pylist(self._unwritten, _SCHEMA))
            self._unwritten = []
        if not self.lacking:
            self._file.close()

    def facts(self) -> dict[str, Any]:
        return {
            "prompt_keys": list(self._keys.values()),
            "samples": len(self) * self._samples,
            "failed": {key: sorted(indices) for key, indices in self._failed.items()},
            "mends": self._earlier is not None,
        }

    def write_grades(self, file: Path) -> None:
        graded = [
            (*sample, own.verdict, own.answer, own.error, own.score, own.partial_credit)
            for sample, own in self.grades.items()
        ]
        pl.DataFrame(graded, orient="row", infer_schema_length=None).write_parquet(file)

    @cached_property
    def _file(self) -> pq.ParquetWriter:
        return pq.ParquetWriter(self.folder / SAMPLES, _SCHEMA, compression="zstd")

    def _copied(self) -> Iterator[dict[str, Any]]:
        parts = Shards(self._earlier.shards, set(self._keys.values())).read(*_SCHEMA.names) if self._earlier else ()
        rows = (row for _, part in parts for row in part.to_dicts())
        return (row for row in rows if row["index"] not in self.indices[row["problem_id"]])


def read_shard_grades(file: Path) -> dict[tuple[str, int], Grade]:
    rows = pl.read_parquet(file, glob=False).rows()
    return {(problem_id, index): Grade(Verdict(verdict), *rest) for problem_id, index, verdict, *rest in rows}
