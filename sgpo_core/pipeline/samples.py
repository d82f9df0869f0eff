"""The stage that draws samples and keeps their text, in shards that are found again problem by problem."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import closing
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from time import perf_counter
from typing import Any

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from sgpo_core.cluster.failures import explaining_memory
from sgpo_core.cost.ledger import PAPER_SAMPLING, Cost
from sgpo_core.pipeline.problems import Problems
from sgpo_core.pipeline.run import Run
from sgpo_core.pipeline.stage import Outcome, Stage
from sgpo_core.rewards import Attempt, Grade
from sgpo_core.rollout.sampler import Decoding, Request, Rollout, sample_seeds
from sgpo_core.store.artifact import Artifact, Manifest
from sgpo_core.store.digests import digest, table_digest

_FILE = "samples.parquet"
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
    }
)
_ROW_GROUP = 1024


@dataclass(frozen=True)
class Policy:
    """Weights to sample from."""

    key: Callable[[], str]
    prepare: Callable[[], None]
    """Makes them available. It may take locks and run other stages."""
    load: Callable[[], None]
    """Puts them into the sampler."""
    after: tuple[Outcome, ...] = ()
    folder: Callable[[], str] = str
    """Where a learner can start from them, once they are prepared."""

    @classmethod
    def base(cls, run: Run) -> "Policy":
        def load() -> None:
            run.workers.trained_to = None
            run.engines().use_weights(run.base_folder())

        return cls(lambda: run.model.identity, lambda: None, load, (), run.model.with_weights)


class SamplesStage(Stage):
    kind = "samples"
    needs_model = True

    def __init__(self, run: Run, name: str, problems: Problems, policy: Policy) -> None:
        super().__init__(run, name, [problems.outcome, *policy.after])
        self.problems, self._policy = problems, policy
        self.early_grades: dict[tuple[str, int], Future[Grade]] = {}
        """By problem and index, for samples that were graded while the rest still decoded."""

    def settings(self) -> dict[str, Any]:
        settings = self.run.settings
        if self.command == "profile":
            own = settings.profile.model_dump() | settings.sampling.model_dump() | {"top_p": 1.0}
        elif self.command == "distill":
            own = settings.distill.model_dump() | settings.sampling.model_dump() | {"top_p": 1.0, "seed": 0}
        else:
            own = settings.eval.model_dump() | {"max_tokens": settings.eval_max_tokens}
        names = ("samples", "seed", "max_tokens", "temperature", "top_p")
        return {self.command: {name: own[name] for name in names}, "stop": sorted(settings.sampling.stop)}

    def inputs(self) -> dict[str, Any]:
        return {"policy": self._policy.key(), "prompts": table_digest(self.problems.frame, "prompt_key")}

    @cached_property
    def _pool(self) -> str:
        """Starts the key of every shard that was drawn this way, for whatever problems."""
        return digest(["shard", self.version, self.manifest.settings, self.manifest.inputs["policy"]])

    def lock_name(self) -> str:
        return f"shard-{self._pool}"

    def find(self) -> Artifact | None:
        index = super().find()
        return index if index and not self._missing() else None

    def make(self) -> Outcome:
        # Shards that other problem sets left may hold everything, and then no device is needed.
        self.needs_model = bool(self._missing())
        return super().make()

    def prepare(self) -> None:
        if self.needs_model:
            self._policy.prepare()

    def build(self, folder: Path) -> dict[str, Any]:
        run, frame = self.run, self.problems.frame
        if missing := self._missing():
            rows = frame.filter(pl.col("prompt_key").is_in(missing))
            run.events.say(f"{self.name}: sampling {len(rows)} problems; {len(frame) - len(rows)} are stored.")
            run.events.progress(self.name, len(frame) - len(rows), len(frame))
            with explaining_memory():
                self._policy.load()
                # Shards are cut the same way after a crash, so a resumed run decodes the same batches.
                size = run.settings.resources.shard_problems * run.workers.reserve().replicas
                for number, shard in enumerate(rows.iter_slices(size)):
                    self._sample_shard(shard, done=len(frame) - len(rows) + number * size)
        drawn = self.read(_SCHEMA.names)
        return {
            "cost": asdict(self._cost(drawn, drawn["device_seconds"].sum())),
            "parameters": run.model.shape.parameters,
        }

    def read(self, columns: list[str]) -> pl.DataFrame:
        """These problems' samples in order, each with its share of its shard's device time."""
        wanted, parts = set(self.problems.frame["prompt_key"]), []
        for shard in self._shards():
            if own := wanted.intersection(shard.facts["prompt_keys"]):
                wanted -= own
                cost = shard.facts["cost"]
                part = pl.scan_parquet(shard.path / _FILE, glob=False).filter(pl.col("prompt_key").is_in(own))
                parts.append(
                    part.with_columns(device_seconds=pl.col("tokens") * cost["device_seconds"] / cost["tokens"])
                )
        return pl.concat(parts).select(*columns, "device_seconds").sort("problem_id", "index").collect()

    def _shards(self) -> Iterator[Artifact]:
        found = (self.run.find("shard", key) for key in self.run.store.keys("shard", self._pool))
        return filter(None, found)

    def _missing(self) -> set[str]:
        return set(self.problems.frame["prompt_key"]).difference(*(s.facts["prompt_keys"] for s in self._shards()))

    def _sample_shard(self, shard: pl.DataFrame, done: int) -> None:
        run, own, problems = self.run, self.manifest.settings[self.command], shard.to_dicts()
        decoding = Decoding(
            own["max_tokens"], run.model.stop_ids(run.settings.sampling.stop), own["temperature"], own["top_p"]
        )
        requests = [
            Request(
                row["prompt_ids"], sample_seeds(own["seed"], self.command, 0, row["problem_id"], range(own["samples"]))
            )
            for row in problems
        ]
        key, started = f"{self._pool}-{table_digest(shard, 'prompt_key')}", perf_counter()
        run.lease.claim("shard", key)
        draft = run.lease.draft()
        pending: list[dict[str, Any]] = []
        with (
            pq.ParquetWriter(draft / _FILE, _SCHEMA) as writer,
            closing(run.engines().sample(requests, decoding)) as drawn,
        ):
            for count, rollout in enumerate(drawn, 1):
                pending.append(self._record(problems[rollout.request], rollout))
                if len(pending) == _ROW_GROUP or count == len(problems) * own["samples"]:
                    writer.write_table(pa.Table.from_pylist(pending, _SCHEMA))
                    pending = []
                run.events.progress(self.name, done + count // own["samples"], len(self.problems.frame))
        seconds, layout = perf_counter() - started, run.workers.reserve()
        cost = self._cost(
            pl.read_parquet(draft / _FILE, columns=["tokens", "flops"], glob=False), seconds * layout.ranks
        )
        facts = {"cost": asdict(cost), "engines": str(layout), "prompt_keys": shard["prompt_key"].to_list()}
        own_fields = {"kind": "shard", "key": key, "facts": facts, "seconds": seconds}
        run.store.publish(draft, Manifest(**self.manifest.model_dump() | own_fields))
        run.spent[self.command] += cost

    def _record(self, problem: dict[str, Any], rollout: Rollout) -> dict[str, Any]:
        text = completion_text(self.run.model.tokenizer, rollout)
        attempt = Attempt(text, problem["answer"], rollout.finished, problem["columns"])
        self.early_grades[problem["problem_id"], rollout.index] = self.run.grader.submit(attempt)
        return {
            "prompt_key": problem["prompt_key"],
            "problem_id": problem["problem_id"],
            "index": rollout.index,
            "text": text,
            "finished": rollout.finished,
            "tokens": len(rollout.tokens),
            "prompt_tokens": len(problem["prompt_ids"]),
            "flops": self.run.model.shape.flops(rollout.work),
        }

    def _cost(self, samples: pl.DataFrame, device_seconds: Any) -> Cost:
        # Python's integers, since a large run's FLOPs overflow 64 bits.
        tokens, executed = sum(samples["tokens"]), sum(samples["flops"])
        paper = PAPER_SAMPLING * self.run.model.shape.parameters * tokens
        return Cost(paper, executed, len(samples), tokens, float(device_seconds))


def completion_text(tokenizer: Any, rollout: Rollout) -> str:
    """As the model wrote it, without the stop token."""
    tokens = rollout.tokens[:-1] if rollout.finished else rollout.tokens
    return str(tokenizer.decode(tokens, clean_up_tokenization_spaces=False))
