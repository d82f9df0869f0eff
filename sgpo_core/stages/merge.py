"""The stage that merges a tuned model with its origin, at a given α or at the largest that keeps it reasoning."""

import re
import shutil
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from time import perf_counter
from typing import Annotated, Any

from sgpo_core.config.merge import MergeSettings
from sgpo_core.config.settings import SamplingSettings
from sgpo_core.engines.failures import explaining_memory
from sgpo_core.errors import InputError
from sgpo_core.rewards.grade import Attempt, Grade, Verdict
from sgpo_core.rl.environment import Job, OneAnswer
from sgpo_core.rl.roll_out import as_room_allows, roll_out
from sgpo_core.rl.trajectory import Trajectory
from sgpo_core.rollout.sampler import sample_seeds
from sgpo_core.stages.keys import KeyedBy, but_for
from sgpo_core.stages.log import Log
from sgpo_core.stages.shelf import Shelf
from sgpo_core.stages.stage import Stage
from sgpo_core.stages.subset import Subset
from sgpo_core.stages.weights import Weights
from sgpo_core.stages.workers import Workers
from sgpo_core.store.artifact import Artifact
from sgpo_core.store.records import Role

_HALVINGS = 6


@dataclass(frozen=True, eq=False)
class Search:
    """For the largest α that keeps the model reasoning."""

    merge: Annotated[MergeSettings, KeyedBy(lambda merge: but_for(merge, "tuned"))]
    problems: Annotated[Subset, KeyedBy(Subset.as_asked)]
    sampling: Annotated[SamplingSettings, KeyedBy(lambda sampling: sampling.temperature)]
    resources: dict[str, Any]


@dataclass(frozen=True, eq=False)
class MergeStage(Stage):
    kind, is_cheap = "merged", False

    untuned: Weights
    tuned: Weights
    alpha: float | Search
    stop: tuple[str, ...]

    def lacking(self, shelf: Shelf, workers: Workers) -> list[tuple[Stage, Role]]:
        return [*self.untuned.lacking(shelf), *self.tuned.lacking(shelf)]

    def needs_devices(self, shelf: Shelf) -> bool:
        return isinstance(self.alpha, Search)

    def store(self, shelf: Shelf, workers: Workers, log: Log, lock: ExitStack) -> Artifact:
        from sgpo_core.modeling.blend import Blend
        from sgpo_core.modeling.model import ModelSpec

        started, model = perf_counter(), self.untuned.model
        # The merged model, and one that the search is trying.
        shelf.store.require_space(2 * 4 * model.shape.parameters, "Merging")
        folders = (own.folder(shelf) for own in (self.untuned, self.tuned))
        blend = Blend(*(ModelSpec(folder, trust_remote_code=model.trust_remote_code) for folder in folders))

        def merged(alpha: float) -> Path:
            model.describe_into(draft := shelf.draft(), model.stop_ids(self.stop))
            blend.write(draft, alpha)
            return draft

        search = self.alpha
        alpha, tried = self._search(search, merged, workers, log) if isinstance(search, Search) else (search, [])
        return self.publish(shelf, merged(alpha), {"alpha": alpha, "tried": tried}, log.name, perf_counter() - started)

    def _search(
        self, search: Search, merged: Callable[[float], Path], workers: Workers, log: Log
    ) -> tuple[float, list[dict[str, float]]]:
        tried: list[dict[str, float]] = []

        def still_reasons(alpha: float) -> bool:
            answers = self._answers(search, merged(alpha), f"{self.key}-{alpha}", workers)
            share = fmean(answer.right for answer in answers)
            tried.append({"alpha": alpha, "trace_share": share})
            log.say(f"{log.name}: at α = {alpha:g}, {share:.0%} of the answers reason.")
            if alpha == 0 and share < search.merge.trace_share:
                lacking = next(answer.text for answer in answers if not answer.right)
                raise InputError(
                    f"Even before tuning, merge.trace is found in only {share:.0%} of the answers. One begins "
                    f"{lacking!r}. Change merge.trace or merge.max_tokens, or set merge.alpha."
                )
            return share >= search.merge.trace_share

        return largest_passing(still_reasons), tried

    def _answers(self, search: Search, folder: Path, key: str, workers: Workers) -> list[Trajectory]:
        """One to each problem, with the same seeds for every α."""

        def find_trace(attempt: Attempt) -> Future[Grade]:
            grade = Future[Grade]()
            grade.set_result(Grade(Verdict.of(bool(re.search(search.merge.trace, attempt.completion))), None))
            return grade

        model, problems = self.untuned.model, search.problems
        ids = problems.frame["problem_id"]
        jobs = (Job(problems.problem(name), sample_seeds(0, "merge", 0, name, range(1))) for name in ids)
        decoding = model.decoding(search.merge.max_tokens, self.stop, search.sampling.temperature)
        with explaining_memory():
            workers.running().have_weights(key, lambda: (str(folder), None))
            environment, queue = OneAnswer(model.tokenizer, find_trace), workers.group.engines.queue
            with closing(roll_out(as_room_allows(jobs), environment, queue, decoding)) as answered:
                answers = [answer for _, answer in answered]
        queue.confirm()
        shutil.rmtree(folder)
        return answers


def largest_passing(passes: Callable[[float], bool]) -> float:
    """From 0 to 1, by bisection."""
    low, high = 0.0, 1.0
    if not passes(low):
        return low
    if passes(high):
        return high
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        low, high = (middle, high) if passes(middle) else (low, middle)
    return low
