"""The stage that draws samples and keeps them, in shards that are found again problem by problem."""

from collections.abc import Generator, Iterator, MutableMapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, field, replace
from time import perf_counter
from typing import Annotated, Any
from weakref import WeakKeyDictionary

import polars as pl

from sgpo_core.engines.failures import explaining_memory
from sgpo_core.rl.earlier_answers import EarlierAnswers
from sgpo_core.rl.environment import Job
from sgpo_core.rl.roll_out import as_room_allows, roll_out
from sgpo_core.rl.trajectory import Trajectory
from sgpo_core.rollout.sampler import sample_seeds
from sgpo_core.stages.grading import Grading
from sgpo_core.stages.keys import KeyedBy, Unkeyed, describe
from sgpo_core.stages.log import Log
from sgpo_core.stages.sampling_cost import sampling_cost
from sgpo_core.stages.shards import Shards, ShardWriter
from sgpo_core.stages.shelf import Shelf
from sgpo_core.stages.stage import FAILURES, Stage
from sgpo_core.stages.stored_answers import answers_in
from sgpo_core.stages.subset import Subset
from sgpo_core.stages.weights import Weights
from sgpo_core.stages.workers import Workers
from sgpo_core.store.artifact import Artifact
from sgpo_core.store.digests import digest
from sgpo_core.store.records import Role


@dataclass(frozen=True)
class Sampling:
    purpose: str
    """profile, evaluate or distill. Each draws with seeds of its own."""
    samples: int
    seed: int
    max_tokens: int
    temperature: float
    top_p: float
    stop: Annotated[tuple[str, ...], KeyedBy(sorted)] = ()
    resources: dict[str, Any] = field(default_factory=dict)
    """Those that can change a sample."""


@dataclass(frozen=True, eq=False)
class SamplesStage(Stage):
    """Its artifact only names the shards."""

    kind, is_cheap = "samples", False

    policy: Weights
    sampling: Sampling
    problems: Annotated[Subset, KeyedBy(Subset.as_asked)]
    """Their verifiers grade while the rest still decode. Those grades are no part of this artifact."""
    shard_problems: Unkeyed[int]
    beside: Unkeyed[Sequence[Subset]] = ()
    """Those of other stages that sample alike. They join the queue, so that no set waits for its longest answer."""

    @property
    def family(self) -> str:
        """It starts the key of every shard that was drawn this way, for whatever problems."""
        how = [self.policy.identity(), describe(self.sampling), self.problems.episodes]
        return digest(["shard", self.version, self.redone, *how])

    def find(self, shelf: Shelf) -> Artifact | None:
        index = super().find(shelf)
        return index if index and all(shelf.find("shard", key) for key in index.facts["shards"]) else None

    def is_drawn(self, shelf: Shelf) -> bool:
        """The shards that other problem sets left may hold everything."""
        return not self._shards(shelf, self.problems).missing

    def is_at_hand(self, shelf: Shelf) -> bool:
        return self.is_drawn(shelf)

    def lacking(self, shelf: Shelf, workers: Workers) -> list[tuple[Stage, Role]]:
        is_retry = self.find(shelf) is not None
        return self.policy.lacking_for_samples(shelf, workers) if is_retry or not self.is_drawn(shelf) else []

    def needs_devices(self, shelf: Shelf) -> bool:
        return bool(self.incomplete) or not self.is_drawn(shelf)

    def store(self, shelf: Shelf, workers: Workers, log: Log, lock: ExitStack) -> Artifact:
        started, before = perf_counter(), self._shards(shelf, self.problems)
        if before.missing or self.incomplete:
            with explaining_memory():
                self.policy.load(shelf, workers)
                self._sample(shelf, workers, log)
        shards = self._shards(shelf, self.problems)
        cost, seconds = sampling_cost(shards, self.problems)
        facts = {"shards": shards.keys, FAILURES: shards.failures, "cost": asdict(cost), "seconds": seconds}
        return self.publish(shelf, shelf.draft(), facts, log.name, perf_counter() - started)

    def _shards(self, shelf: Shelf, problems: Subset) -> Shards:
        return Shards.covering(shelf, self.family, problems.frame["prompt_key"])

    def _sample(self, shelf: Shelf, workers: Workers, log: Log) -> None:
        """Streams all that is missing through one queue, and stores each shard as its last sample ends."""
        writers, size = [], self.shard_problems * workers.reserve().replicas
        covered: set[str] = set()
        for problems in (self.problems, *self.beside):
            stored = self._shards(shelf, problems)
            failed = stored.failed if self.incomplete and problems is self.problems else {}
            for keys, earlier in ((stored.missing - covered, None), (failed.keys(), stored)):
                parts = problems.frame.filter(pl.col("prompt_key").is_in(keys)).iter_slices(size)
                writers += [ShardWriter(problems, part, self.sampling.samples, shelf.draft, earlier) for part in parts]
            covered |= stored.missing
        wanted, drawn = sum(len(own.frame) for own in (self.problems, *self.beside)), sum(map(len, writers))
        sets = f" of {1 + len(self.beside)} benchmarks" if self.beside else ""
        log.say(f"{log.name}: sampling {drawn} problems{sets}; {wanted - drawn} are stored.")
        log.progress(wanted - drawn, wanted)
        writer_of: WeakKeyDictionary[Job, ShardWriter] = WeakKeyDictionary()
        grading, before = Grading(workers, self.problems, *self.beside), perf_counter()
        left = sum(writer.lacking for writer in writers)
        jobs = self._jobs(
            writers, writer_of, self._earlier(shelf) if workers.reserve().draft_tokens else EarlierAnswers()
        )
        with closing(self._roll_out(jobs, grading, workers)) as scored:
            for job, trajectory in scored:
                writer, since, before, left = writer_of[job], before, perf_counter(), left - 1
                writer.add(trajectory, before - since)
                log.progress(wanted + -left // self.sampling.samples, wanted)
                if not writer.lacking:
                    # A verifier's failure spoils no sample, so those are stored first.
                    self._publish(writer, shelf, workers, log)
                    grading.check(writer.problems, ((own, grade) for (own, _), grade in writer.grades.items()))
                    writer.grades.clear()

    def _earlier(self, shelf: Shelf) -> EarlierAnswers:
        """Those that the policy gave before it was trained, as far as they are stored."""
        if not self.policy.start:
            return EarlierAnswers()
        problems = pl.concat(own.frame.select("problem_id", "prompt_key") for own in (self.problems, *self.beside))
        family = replace(self, policy=self.policy.start).family
        return answers_in(Shards.covering(shelf, family, problems["prompt_key"]), problems)

    def _jobs(
        self, writers: list[ShardWriter], writer_of: MutableMapping[Job, ShardWriter], earlier: EarlierAnswers
    ) -> Iterator[Job]:
        for writer in writers:
            for problem_id, indices in writer.indices.items():
                seeds = sample_seeds(self.sampling.seed, self.sampling.purpose, 0, problem_id, indices)
                writer_of[job := Job(writer.problems.problem(problem_id), seeds, earlier.of(problem_id))] = writer
                yield job

    def _roll_out(
        self, jobs: Iterator[Job], grading: Grading, workers: Workers
    ) -> Generator[tuple[Job, Trajectory], None, None]:
        own = self.sampling
        decoding = self.problems.model.decoding(own.max_tokens, own.stop, own.temperature, own.top_p)
        return roll_out(as_room_allows(jobs), grading.environment(own.stop), workers.group.engines.queue, decoding)

    def _publish(self, writer: ShardWriter, shelf: Shelf, workers: Workers, log: Log) -> None:
        workers.group.engines.queue.confirm()
        layout, facts = workers.reserve(), writer.facts()
        key = f"{self.family}-{digest(facts)}"
        facts |= {
            "engines": str(layout),
            "devices": layout.ranks,
            "rejected_flops": self.problems.model.shape.flops(writer.rejected),
        }
        shard = shelf.publish(
            writer.folder, self.manifest(log.name, kind="shard", key=key, facts=facts, seconds=writer.seconds)
        )
        log.spend(sampling_cost(Shards([shard], set(facts["prompt_keys"])), writer.problems)[0])
        # On disk, so that memory does not grow with the samples.
        file = shelf.draft() / "grades.parquet"
        writer.write_grades(file)
        workers.graded[key, writer.problems.parts[0].made.role.name] = file
