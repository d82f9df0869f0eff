"""The stage that draws samples and keeps them, in shards that are found again problem by problem."""

from collections.abc import Generator, Iterator, MutableMapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from time import perf_counter
from typing import Any
from weakref import WeakKeyDictionary

import polars as pl

from sgpo_core.cost.ledger import PAPER_SAMPLING, Cost, total
from sgpo_core.engines.failures import explaining_memory
from sgpo_core.rewards.grade import Grade
from sgpo_core.rl.environment import Job
from sgpo_core.rl.roll_out import as_room_allows, roll_out
from sgpo_core.rl.trajectory import Trajectory
from sgpo_core.rollout.sampler import sample_seeds
from sgpo_core.stages.environments import environment_for
from sgpo_core.stages.grading import Grading
from sgpo_core.stages.policy import Policy
from sgpo_core.stages.shards import (
    EPISODE,
    SAMPLES,
    TRAJECTORY,
    ShardWriter,
    pool_of,
    read_samples,
    read_shard_grades,
    shards_of,
    stored_trajectory,
)
from sgpo_core.stages.stage import Outcome, Stage
from sgpo_core.stages.subset import Problems
from sgpo_core.store.artifact import Artifact
from sgpo_core.store.digests import digest, table_digest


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
    """Their verifiers grade while the rest still decode. Those grades are no part of this artifact."""
    beside: Sequence[Problems] = ()
    """Those of other stages that sample alike. They join the queue, so that no set waits for its longest answer."""
    to_train_on: bool = False
    """Then only the shards that hold token ids and log-probs count."""

    @property
    def after(self) -> Sequence[Outcome[Stage]]:
        return [*self.problems.parts, *self.policy.after]

    def settings(self) -> dict[str, Any]:
        return {
            self.purpose: asdict(self.sampling),
            "stop": sorted(self.stop),
            **self.numerics,
        } | self.problems.environment()

    def inputs(self) -> dict[str, Any]:
        own = {"policy": self.policy.key, "prompts": table_digest(self.problems.frame, "prompt_key")}
        return own | ({"with": "logprobs"} if self.to_train_on else {})

    @cached_property
    def _pool(self) -> str:
        return pool_of(self.manifest)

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
        if self._missing():
            with explaining_memory():
                self.workspace.running_workers().have_weights(self.policy.key, self.policy.files)
                self._sample()
        cost = total(self._share(shard, part) for shard, part in self.read("tokens", "flops"))
        return {"cost": asdict(cost), "parameters": self.policy.model.shape.parameters}

    def read(self, *columns: str) -> Iterator[tuple[Artifact, pl.DataFrame]]:
        """These problems' samples, a few hundred at a time and in no order, each part with its shard."""
        return read_samples(self._shards(), self.problems.frame["prompt_key"], columns)

    def texts(self, chosen: pl.DataFrame) -> pl.DataFrame:
        """Adds `text` to rows of problem_id and index."""
        parts = self.read("problem_id", "index", "text")
        return pl.concat(chosen.join(part, on=["problem_id", "index"]) for _, part in parts)

    def trajectories(self) -> dict[str, list[Trajectory]]:
        """By their problem's id, and ungraded."""
        columns = (*TRAJECTORY, *(EPISODE if self.problems.environment() else ()))
        rows = pl.concat(part for _, part in self.read("problem_id", *columns)).sort("problem_id", "index")
        groups = rows.unique(["problem_id", "index"], keep="first", maintain_order=True).partition_by("problem_id")
        problems = (self.problems.problem(group["problem_id"][0]) for group in groups)
        return {
            problem.id: [stored_trajectory(problem, row) for row in group.to_dicts()]
            for problem, group in zip(problems, groups, strict=True)
        }

    def grades(self, shard: Artifact) -> dict[tuple[str, int], Grade]:
        """By problem and index, if this run drew the shard."""
        file = self.workspace.graded.get((shard.manifest.key, self.problems.parts[0].stage.name))
        return read_shard_grades(file) if file else {}

    def _shards(self) -> list[Artifact]:
        return shards_of(self.workspace, self.manifest, self.to_train_on or self.problems.reads_rows)

    def _stored(self) -> set[str]:
        return {prompt_key for shard in self._shards() for prompt_key in shard.facts["prompt_keys"]}

    def _missing(self) -> set[str]:
        return set(self.problems.frame["prompt_key"]) - self._stored()

    def _sample(self) -> None:
        """Streams all that is missing through one queue, and stores each shard as its last sample ends."""
        workspace, own, covered = self.workspace, self.sampling, self._stored()
        missing: list[tuple[Problems, pl.DataFrame]] = []
        for problems in (self.problems, *self.beside):
            missing.append((problems, problems.frame.filter(~pl.col("prompt_key").is_in(covered))))
            covered.update(problems.frame["prompt_key"])
        wanted = sum(len(problems.frame) for problems, _ in missing)
        stored = wanted - sum(len(rows) for _, rows in missing)
        sets = f" of {len(missing)} benchmarks" if self.beside else ""
        workspace.events.say(f"{self.name}: sampling {wanted - stored} problems{sets}; {stored} are stored.")
        workspace.events.progress(self.name, stored, wanted)
        shards: WeakKeyDictionary[Job, ShardWriter] = WeakKeyDictionary()
        grading, before = Grading(workspace, self.problems, *self.beside), perf_counter()
        with closing(self._roll_out(self._jobs(missing, shards), grading)) as scored:
            for count, (job, trajectory) in enumerate(scored, 1):
                shard, since, before = shards[job], before, perf_counter()
                shard.add(trajectory, self.policy.model.shape.flops(trajectory.work), before - since)
                workspace.events.progress(self.name, stored + count // own.samples, wanted)
                if shard.complete:
                    self._finish(shard, grading)

    def _finish(self, shard: ShardWriter, grading: Grading) -> None:
        """A verifier's failure spoils no sample, so those are stored first. A failed episode would stay failed."""
        if not shard.has_failed_episodes:
            self._publish(shard)
        grading.check(shard.problems, ((own, grade) for (own, _), grade in shard.grades.items()))
        if shard.has_failed_episodes:
            self._publish(shard)

    def _jobs(
        self, missing: list[tuple[Problems, pl.DataFrame]], shards: MutableMapping[Job, ShardWriter]
    ) -> Iterator[Job]:
        workspace, own = self.workspace, self.sampling
        for problems, rows in missing:
            for part in rows.iter_slices(workspace.shard_problems * workspace.workers.reserve().replicas):
                shard = ShardWriter(problems, part, own.samples, workspace.lease.draft())
                for problem_id in part["problem_id"]:
                    seeds = sample_seeds(own.seed, self.purpose, 0, problem_id, range(own.samples))
                    shards[job := Job(problems.problem(problem_id), seeds)] = shard
                    yield job

    def _roll_out(self, jobs: Iterator[Job], grading: Grading) -> Generator[tuple[Job, Trajectory], None, None]:
        workspace, own, model = self.workspace, self.sampling, self.policy.model
        environment = environment_for(grading, self.stop, self.problems, *self.beside)
        decoding = model.decoding(own.max_tokens, self.stop, own.temperature, own.top_p)
        return roll_out(as_room_allows(jobs), environment, workspace.workers.engines.queue, decoding)

    def _publish(self, shard: ShardWriter) -> None:
        workspace, key = self.workspace, f"{self._pool}-{digest([table_digest(shard.rows, 'prompt_key'), 'logprobs'])}"
        workspace.workers.engines.queue.confirm()
        workspace.lease.claim("shard", key)
        layout = workspace.workers.reserve()
        counts = pl.read_parquet(shard.folder / SAMPLES, columns=["tokens", "flops"], glob=False)
        cost = self._cost(counts, shard.seconds * layout.ranks)
        facts = {"cost": asdict(cost), "engines": str(layout), "prompt_keys": list(shard.prompt_keys.values())}
        own = {"kind": "shard", "key": key, "facts": facts | {"logprobs": True}, "seconds": shard.seconds}
        workspace.publish(shard.folder, self.manifest.model_copy(update=own))
        workspace.spent[self.purpose] += cost
        # On disk, so that memory does not grow with the samples.
        workspace.graded[key, shard.problems.parts[0].stage.name] = file = workspace.lease.draft() / "grades.parquet"
        shard.write_grades(file)

    def _share(self, shard: Artifact, samples: pl.DataFrame) -> Cost:
        whole = Cost(**shard.facts["cost"])
        return self._cost(samples, whole.device_seconds * sum(samples["tokens"]) / max(whole.tokens, 1))

    def _cost(self, samples: pl.DataFrame, device_seconds: float) -> Cost:
        # Python's integers, since a large run's FLOPs overflow 64 bits.
        tokens, executed = sum(samples["tokens"]), sum(samples["flops"])
        paper = PAPER_SAMPLING * self.policy.model.shape.parameters * tokens
        return Cost(paper, executed, len(samples), tokens, device_seconds)
