"""A shard of samples: its files, its writer, and how it is found again."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple
from math import fsum
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from sgpo_core.rewards.grade import Failure, Grade, Verdict
from sgpo_core.rl.trajectory import EpisodeRecord, Problem, Trajectory
from sgpo_core.stages.subset import Problems
from sgpo_core.stages.workspace import Workspace
from sgpo_core.store.artifact import Artifact, Manifest
from sgpo_core.store.digests import digest

SAMPLES, ROW_GROUP = "samples.parquet", 512
# Raise it together with that of the samples' stage.
_VERSION = 1
_SCHEMA = pa.schema(
    {
        "prompt_key": pa.string(),
        "problem_id": pa.string(),
        "index": pa.int32(),
        "text": pa.string(),
        "finished": pa.bool_(),
        "tokens": pa.int64(),
        "prompt_tokens": pa.int64(),
        "flops": pa.int64(),
        # Shards of the first release lack these.
        "token_ids": pa.list_(pa.int32()),
        "logprob": pa.float64(),
        # Only episodes fill these.
        "mask": pa.list_(pa.bool_()),
        "starts": pa.list_(pa.int32()),
        "episode": pa.string(),
    }
)
TRAJECTORY, EPISODE = ("index", "text", "finished", "token_ids", "logprob"), ("mask", "starts", "episode")


class ShardWriter:
    """It writes trajectories as they come, so that memory does not grow with them."""

    def __init__(self, problems: Problems, rows: pl.DataFrame, samples: int, folder: Path) -> None:
        self.problems, self.rows, self.folder, self._expected = problems, rows, folder, len(rows) * samples
        self.prompt_keys: dict[str, str] = dict(rows.select("problem_id", "prompt_key").rows())
        self.grades: dict[tuple[str, int], Grade] = {}
        self.seconds, self.has_failed_episodes = 0.0, False
        self._unwritten: list[dict[str, Any]] = []
        self._file = pq.ParquetWriter(folder / SAMPLES, _SCHEMA, compression="zstd")

    @property
    def complete(self) -> bool:
        return len(self.grades) == self._expected

    def add(self, trajectory: Trajectory, flops: int, seconds: float) -> None:
        problem, self.seconds = trajectory.problem, self.seconds + seconds
        self.grades[problem.id, trajectory.index] = trajectory.grade
        self._unwritten.append(
            {
                "prompt_key": self.prompt_keys[problem.id],
                "problem_id": problem.id,
                "index": trajectory.index,
                "text": trajectory.text,
                "finished": trajectory.finished,
                "tokens": trajectory.length,
                "prompt_tokens": len(problem.prompt),
                "flops": flops,
                "token_ids": trajectory.tokens,
                "logprob": fsum(trajectory.logprobs),
            }
        )
        if episode := trajectory.episode:
            self._unwritten[-1] |= {"mask": trajectory.mask, "starts": trajectory.starts, "episode": episode.dump()}
            self.has_failed_episodes |= isinstance(episode.outcome, Failure)
        if self.complete or len(self._unwritten) == ROW_GROUP:
            self._file.write_table(pa.Table.from_pylist(self._unwritten, _SCHEMA))
            self._unwritten = []
        if self.complete:
            self._file.close()

    def write_grades(self, file: Path) -> None:
        graded = [(*sample, *astuple(grade)) for sample, grade in self.grades.items()]
        pl.DataFrame(graded, orient="row", infer_schema_length=None).write_parquet(file)


def pool_of(samples: Manifest) -> str:
    """Starts the key of every shard that was drawn this way, for whatever problems."""
    return digest(["shard", _VERSION, samples.settings, samples.inputs["policy"]])


def shards_of(workspace: Workspace, samples: Manifest, needs_tokens: bool) -> list[Artifact]:
    found = (workspace.find("shard", key) for key in workspace.store.keys("shard", pool_of(samples)))
    shards = [shard for shard in found if shard and (shard.facts.get("logprobs") or not needs_tokens)]
    # A problem may have been drawn again for its log-probs, and stored grades are those of the first draw.
    return sorted(shards, key=lambda shard: bool(shard.facts.get("logprobs")))


def read_samples(
    shards: Iterable[Artifact], prompt_keys: Iterable[str], columns: Sequence[str]
) -> Iterator[tuple[Artifact, pl.DataFrame]]:
    wanted = set(prompt_keys)
    for shard in shards:
        if own := wanted.intersection(shard.facts["prompt_keys"]):
            wanted -= own
            with pq.ParquetFile(shard.path / SAMPLES) as file:
                for batch in file.iter_batches(ROW_GROUP, columns=["prompt_key", *columns], use_threads=False):
                    # Built straight from a batch, each column would keep the whole batch's text alive.
                    part = pl.DataFrame(pl.from_arrow(batch))
                    yield shard, part.filter(pl.col("prompt_key").is_in(own)).select(columns)


def stored_trajectory(problem: Problem, row: dict[str, Any]) -> Trajectory:
    """Only the sum of a sample's log-probs is stored, so its tokens share that evenly."""
    tokens = tuple(row["token_ids"])
    mask = tuple(row.get("mask") or [True] * len(tokens))
    share, episode = row["logprob"] / max(sum(mask), 1), row.get("episode") and EpisodeRecord.load(row["episode"])
    return Trajectory(
        problem,
        row["index"],
        tokens,
        mask,
        logprobs=tuple(share * written for written in mask),
        versions=(0,) * len(tokens),
        starts=tuple(row.get("starts", ())),
        text=row["text"],
        finished=row["finished"],
        episode=episode,
    )


def read_shard_grades(file: Path) -> dict[tuple[str, int], Grade]:
    rows = pl.read_parquet(file, glob=False).rows()
    return {(problem_id, index): Grade(Verdict(verdict), *rest) for problem_id, index, verdict, *rest in rows}
