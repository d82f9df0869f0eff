"""The stage that draws samples and keeps them, in shards that are found again problem by problem."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from time import perf_counter
from typing import Any

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from sgpo_core.cluster.failures import explaining_memory
from sgpo_core.cost.ledger import PAPER_SAMPLING, Cost, total
from sgpo_core.rewards.grade import Grade, Verdict
from sgpo_core.rewards.health import Health
from sgpo_core.rewards.verifier import Verifier
from sgpo_core.rl.environment import OneAnswer
from sgpo_core.rl.roll_out import roll_out
from sgpo_core.rl.trajectory import Trajectory
from sgpo_core.rollout.sampler import Decoding, sample_seeds
from sgpo_core.stages.policy import Policy
from sgpo_core.stages.problems import Problems
from sgpo_core.stages.stage import Outcome, Stage
from sgpo_core.store.artifact import Artifact
from sgpo_core.store.digests import digest, table_digest

_FILE, _GRADES = "samples.parquet", "grades.parquet"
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
        # Shards of the first release lack this.
        "token_ids": pa.list_(pa.int32()),
    }
)
_ROW_GROUP = 512


@dataclass(frozen=True)
class Sampling:
    samples: int
    seed: int
    max_tokens: int
    temperature: float
    top_p: float = 1.0


@dataclass(frozen=True, eq=False)
class SamplesStage(Stage):
    kind = "samples"

    purpose: str
    """profile, evaluate or distill. Each draws with seeds of its own."""
    sampling: Sampling
    stop: tuple[str, ...]
    numerics: dict[str, Any]
    policy: Policy
    problems: Problems
    verifier: Verifier
    """It grades while the rest still decode. Its grades are no part of this artifact."""
    _graded: dict[str, Path] = field(default_factory=dict, init=False)

    @property
    def after(self) -> Sequence[Outcome[Stage]]:
        return [self.problems.outcome, *self.policy.after]

    def settings(self) -> dict[str, Any]:
        return {self.purpose: asdict(self.sampling), "stop": sorted(self.stop), **self.numerics}

    def inputs(self) -> dict[str, Any]:
        return {"policy": self.policy.key, "prompts": table_digest(self.problems.frame, "prompt_key")}

    @cached_property
    def _pool(self) -> str:
        """Starts the key of every shard that was drawn this way, for whatever problems."""
        return digest(["shard", self.version, self.manifest.settings, self.manifest.inputs["policy"]])

    def lock_name(self) -> str:
        return f"shard-{self._pool}"

    def find(self) -> Artifact | None:
        index = super().find()
        return index if index and not self._missing() else None

    def prepare(self) -> None:
        # Shards that other problem sets left may hold everything, and then no device is needed.
        if self._missing():
            self.workspace.workers.reserve()
            self.policy.prepare()

    def build(self, folder: Path) -> dict[str, Any]:
        workspace, frame = self.workspace, self.problems.frame
        if missing := self._missing():
            rows, health = frame.filter(pl.col("prompt_key").is_in(missing)), Health(self.verifier.settings)
            workspace.events.say(f"{self.name}: sampling {len(rows)} problems; {len(frame) - len(rows)} are stored.")
            workspace.events.progress(self.name, len(frame) - len(rows), len(frame))
            with explaining_memory():
                workspace.running_workers().have_weights(self.policy.key, self.policy.files)
                # Shards are cut the same way after a crash, so a resumed run decodes the same batches.
                size = workspace.shard_problems * workspace.workers.reserve().replicas
                for number, shard in enumerate(rows.iter_slices(size)):
                    health.check(self._sample_shard(shard, done=len(frame) - len(rows) + number * size))
        cost = total(self._share(shard, part) for shard, part in self.read("tokens", "flops"))
        return {"cost": asdict(cost), "parameters": self.policy.model.shape.parameters}

    def read(self, *columns: str) -> Iterator[tuple[Artifact, pl.DataFrame]]:
        """These problems' samples, a few hundred at a time and in no order, each part with its shard."""
        wanted = set(self.problems.frame["prompt_key"])
        for shard in self._shards():
            if own := wanted.intersection(shard.facts["prompt_keys"]):
                wanted -= own
                with pq.ParquetFile(shard.path / _FILE) as file:
                    for batch in file.iter_batches(_ROW_GROUP, columns=["prompt_key", *columns], use_threads=False):
                        # Built straight from a batch, each column would keep the whole batch's text alive.
                        part = pl.DataFrame(pl.from_arrow(batch))
                        yield shard, part.filter(pl.col("prompt_key").is_in(own)).select(columns)

    def texts(self, chosen: pl.DataFrame) -> pl.DataFrame:
        """Adds `text` to rows of problem_id and index."""
        parts = self.read("problem_id", "index", "text")
        return pl.concat(chosen.join(part, on=["problem_id", "index"]) for _, part in parts)

    def grades(self, shard: Artifact) -> dict[tuple[str, int], Grade]:
        """By problem and index, if this run drew the shard."""
        file = self._graded.get(shard.manifest.key)
        rows = pl.read_parquet(file, glob=False).rows() if file else []
        return {(problem_id, index): Grade(Verdict(verdict), *rest) for problem_id, index, verdict, *rest in rows}

    def _shards(self) -> Iterator[Artifact]:
        found = (self.workspace.find("shard", key) for key in self.workspace.store.keys("shard", self._pool))
        return filter(None, found)

    def _missing(self) -> set[str]:
        return set(self.problems.frame["prompt_key"]).difference(*(s.facts["prompt_keys"] for s in self._shards()))

    def _roll_out(self, shard: pl.DataFrame, done: int) -> Iterator[Trajectory]:
        workspace, own, model = self.workspace, self.sampling, self.policy.model
        problems = [self.problems.problem(problem_id) for problem_id in shard["problem_id"]]
        seeds = [sample_seeds(own.seed, self.purpose, 0, problem.id, range(own.samples)) for problem in problems]
        environment = OneAnswer(model.tokenizer, workspace.grader(self.verifier).submit)
        decoding = Decoding(own.max_tokens, model.stop_ids(self.stop), own.temperature, own.top_p)
        with closing(roll_out(problems, seeds, environment, workspace.workers.engines.sample, decoding)) as scored:
            for count, (_, trajectory) in enumerate(scored, 1):
                workspace.events.progress(self.name, done + count // own.samples, len(self.problems.frame))
                yield trajectory

    def _sample_shard(self, shard: pl.DataFrame, done: int) -> list[Grade]:
        workspace, key, started = self.workspace, f"{self._pool}-{table_digest(shard, 'prompt_key')}", perf_counter()
        workspace.lease.claim("shard", key)
        draft, trajectories = workspace.lease.draft(), self._roll_out(shard, done)
        prompt_keys = dict(shard.select("problem_id", "prompt_key").rows())
        grades: dict[tuple[str, int], Grade] = {}
        with pq.ParquetWriter(draft / _FILE, _SCHEMA, compression="zstd") as writer:
            while some := list(islice(trajectories, _ROW_GROUP)):
                rows = [self._row(each) | {"prompt_key": prompt_keys[each.problem.id]} for each in some]
                writer.write_table(pa.Table.from_pylist(rows, _SCHEMA))
                grades |= {(each.problem.id, each.index): each.grade for each in some}
        seconds, layout = perf_counter() - started, workspace.workers.reserve()
        counts = pl.read_parquet(draft / _FILE, columns=["tokens", "flops"], glob=False)
        cost = self._cost(counts, seconds * layout.ranks)
        facts = {"cost": asdict(cost), "engines": str(layout), "prompt_keys": list(prompt_keys.values())}
        own = {"kind": "shard", "key": key, "facts": facts, "seconds": seconds}
        workspace.publish(draft, self.manifest.model_copy(update=own))
        workspace.spent[self.purpose] += cost
        # On disk, so that memory does not grow with the samples.
        self._graded[key] = workspace.lease.draft() / _GRADES
        graded = [(*sample, str(grade.verdict), grade.answer, grade.error) for sample, grade in grades.items()]
        pl.DataFrame(graded, orient="row", infer_schema_length=None).write_parquet(self._graded[key])
        return list(grades.values())

    def _row(self, trajectory: Trajectory) -> dict[str, Any]:
        return {
            "problem_id": trajectory.problem.id,
            "index": trajectory.index,
            "text": trajectory.text,
            "finished": trajectory.finished,
            "tokens": trajectory.length,
            "prompt_tokens": len(trajectory.problem.prompt),
            "flops": self.policy.model.shape.flops(trajectory.work),
            "token_ids": trajectory.tokens,
        }

    def _share(self, shard: Artifact, samples: pl.DataFrame) -> Cost:
        whole = Cost(**shard.facts["cost"])
        return self._cost(samples, whole.device_seconds * sum(samples["tokens"]) / whole.tokens)

    def _cost(self, samples: pl.DataFrame, device_seconds: float) -> Cost:
        # Python's integers, since a large run's FLOPs overflow 64 bits.
        tokens, executed = sum(samples["tokens"]), sum(samples["flops"])
        paper = PAPER_SAMPLING * self.policy.model.shape.parameters * tokens
        return Cost(paper, executed, len(samples), tokens, device_seconds)
