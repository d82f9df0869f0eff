"""The stage that merges a tuned model with its origin, at a given α or at the largest that keeps it reasoning."""

import re
import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

from sgpo_core.config.merge import MergeSettings
from sgpo_core.config.settings import SamplingSettings
from sgpo_core.engines.failures import explaining_memory
from sgpo_core.errors import InputError
from sgpo_core.rewards.grade import Attempt, Grade, Verdict
from sgpo_core.rl.environment import Job, OneAnswer
from sgpo_core.rl.roll_out import as_room_allows, roll_out
from sgpo_core.rl.trajectory import Trajectory
from sgpo_core.rollout.sampler import sample_seeds
from sgpo_core.stages.model_source import ModelSource
from sgpo_core.stages.policy import Policy
from sgpo_core.stages.saved_models import whole_model
from sgpo_core.stages.stage import Outcome, Stage
from sgpo_core.stages.subset import Problems
from sgpo_core.store.digests import table_digest

_HALVINGS = 6


@dataclass(frozen=True, eq=False)
class MergeStage(Stage):
    kind = "merged"

    untuned: Policy
    tuned: Policy
    merge: MergeSettings
    calibration: Problems
    sampling: SamplingSettings
    numerics: dict[str, Any]

    @property
    def after(self) -> Sequence[Outcome[Stage]]:
        return [*self.calibration.parts, *self.untuned.after, *self.tuned.after]

    def settings(self) -> dict[str, Any]:
        if self.merge.alpha is not None:
            return {"merge": {"alpha": self.merge.alpha}, "sampling": {"stop": sorted(self.sampling.stop)}}
        sampling = self.sampling.model_dump(mode="json", exclude={"max_tokens"})
        return {"merge": self.merge.model_dump(exclude={"tuned", "alpha"}), "sampling": sampling, **self.numerics}

    def inputs(self) -> dict[str, Any]:
        prompts = {"prompts": table_digest(self.calibration.frame, "prompt_key")} if self.merge.alpha is None else {}
        return {"untuned": self.untuned.key, "tuned": self.tuned.key, **prompts}

    def prepare(self) -> None:
        if self.merge.alpha is None:
            self.workspace.workers.reserve()
        for policy in (self.untuned, self.tuned):
            policy.prepare()

    def build(self, folder: Path) -> dict[str, Any]:
        # The merged model, and one that the search is trying.
        self.workspace.store.require_space(2 * 4 * self.untuned.model.shape.parameters, "Merging")
        tried: list[dict[str, float]] = []

        def still_reasons(alpha: float) -> bool:
            answers = self._answers_at(alpha)
            share = fmean(answer.right for answer in answers)
            tried.append({"alpha": alpha, "trace_share": share})
            self.workspace.events.say(f"{self.name}: at α = {alpha:g}, {share:.0%} of the answers reason.")
            if alpha == 0 and share < self.merge.trace_share:
                lacking = next(answer.text for answer in answers if not answer.right)
                raise InputError(
                    f"Even before tuning, merge.trace is found in only {share:.0%} of the answers. One begins "
                    f"{lacking!r}. Change merge.trace or merge.max_tokens, or set merge.alpha."
                )
            return share >= self.merge.trace_share

        alpha = largest_passing(still_reasons) if self.merge.alpha is None else self.merge.alpha
        self._write(folder, alpha)
        return {"alpha": alpha, "tried": tried}

    @cached_property
    def _blend(self) -> Any:
        from sgpo_core.modeling.blend import Blend
        from sgpo_core.modeling.model import ModelSpec

        trusted = self.untuned.model.trust_remote_code
        return Blend(*(ModelSpec(own.folder(), trust_remote_code=trusted) for own in (self.untuned, self.tuned)))

    def _write(self, folder: Path, alpha: float) -> None:
        model = self.untuned.model
        model.describe_into(folder, model.stop_ids(self.sampling.stop))
        self._blend.write(folder, alpha)

    def _answers_at(self, alpha: float) -> list[Trajectory]:
        """One to each problem, with the same seeds for every α."""
        workspace, model, problems = self.workspace, self.untuned.model, self.calibration
        self._write(draft := workspace.lease.draft(), alpha)
        ids = problems.frame["problem_id"]
        jobs = (Job(problems.problem(name), sample_seeds(0, "merge", 0, name, range(1))) for name in ids)
        decoding = model.decoding(self.merge.max_tokens, self.sampling.stop, self.sampling.temperature)
        with explaining_memory():
            workspace.running_workers().have_weights(f"{self.key}-{alpha}", lambda: (str(draft), None))
            environment, queue = OneAnswer(model.tokenizer, self._find_trace), workspace.workers.engines.queue
            with closing(roll_out(as_room_allows(jobs), environment, queue, decoding)) as answered:
                answers = [answer for _, answer in answered]
        queue.confirm()
        shutil.rmtree(draft)
        return answers

    def _find_trace(self, attempt: Attempt) -> Future[Grade]:
        grade = Future[Grade]()
        grade.set_result(Grade(Verdict.of(bool(re.search(self.merge.trace, attempt.completion))), None))
        return grade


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


@dataclass(frozen=True, eq=False)
class Given(Policy):
    """Another model's weights, in the architecture of `model`."""

    source: ModelSource

    @property
    def key(self) -> str:
        return self.source.identity

    def folder(self) -> str:
        return self.source.with_weights()

    def files(self) -> tuple[str, str | None]:
        return self.folder(), None


@dataclass(frozen=True, eq=False)
class Merged(Policy):
    outcome: Outcome[MergeStage]

    @property
    def key(self) -> str:
        return self.outcome.stage.key

    @property
    def after(self) -> Sequence[Outcome[Stage]]:
        return [self.outcome]

    def folder(self) -> str:
        return str(whole_model(self.workspace, self.outcome.artifact))

    def files(self) -> tuple[str, str | None]:
        return self.folder(), None
