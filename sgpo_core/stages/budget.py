"""What may end training before its plan does: FLOPs, hours, or a held-out score that no longer rises."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

from sgpo_core.config.train import TrainSettings
from sgpo_core.cost.ledger import total
from sgpo_core.errors import InputError
from sgpo_core.rewards.verifier import FIRST_RULES
from sgpo_core.stages.samples import SamplesStage
from sgpo_core.stages.stage import Outcome, Stage
from sgpo_core.stages.step_log import StepLog
from sgpo_core.store.digests import digest, table_digest

_SCORE = "held_out_score"


@dataclass(frozen=True)
class EarlyStopping:
    patience: int
    every: int
    benchmarks: Sequence[SamplesStage]
    """As they are sampled from the starting policy."""

    def identity(self, in_training: dict[str, Any]) -> dict[str, Any]:
        """`in_training` are the verifiers that the key has already."""
        scored = []
        for own in self.benchmarks:
            frame, verifier = own.problems.frame, own.problems.verifiers(rules=FIRST_RULES)
            scored.append([own.settings(), table_digest(frame, "prompt_key"), own.problems.golds_digest(frame)])
            scored[-1] += [] if verifier == in_training else [verifier]
        return {"patience": self.patience, "every": self.every, "benchmarks": digest(scored)}

    def has_stalled(self, scores: Sequence[float]) -> bool:
        """At any time so far, so that a run which resumes ends where it would have ended."""
        best = list(accumulate(scores, max))
        return any(earlier == later for earlier, later in zip(best, best[self.patience :], strict=False))


@dataclass(frozen=True)
class Budget:
    """As one phase sees it."""

    train: TrainSettings
    paid: Sequence[Outcome[Stage]]
    """The samples and the supervised training before it that count."""
    phases: Sequence[Outcome[Stage]]
    """The earlier ones."""
    early_stopping: EarlyStopping | None
    devices: Callable[[], int]

    def inputs(self) -> dict[str, Any]:
        """For a key: what was paid for decides where a limit falls."""
        limited = self.train.max_flops or self.train.max_hours
        return {"paid": [outcome.stage.key for outcome in self.paid]} if limited else {}

    def shares(self, log: StepLog) -> dict[str, float]:
        """How much of each limit is used up, by its setting."""
        if not (self.train.max_flops or self.train.max_hours):
            return {}
        spent = total(outcome.cost for outcome in (*self.paid, *self.phases)) + log.cost
        used = {"max_flops": spent.executed, "max_hours": spent.device_seconds / self.devices() / 3600}
        return {f"train.{name}": own / limit for name, own in used.items() if (limit := getattr(self.train, name))}

    def reason_to_stop(self, log: StepLog) -> str | None:
        if self.early_stopping and self.early_stopping.has_stalled(self._earlier_scores + _scores(log)):
            return "eval.patience"
        return next((setting for setting, share in self.shares(log).items() if share >= 1), None)

    def require_room(self) -> None:
        for setting, share in () if self.phases else self.shares(StepLog()).items():
            if share >= 1:
                raise InputError(f"{setting} leaves nothing for training: the stages before it took {share:.0%} of it.")

    def note_score(self, log: StepLog, score: float) -> None:
        if self.early_stopping:
            log.steps[-1][_SCORE] = score

    @cached_property
    def _earlier_scores(self) -> list[float]:
        return [score for phase in self.phases for score in _scores(StepLog.read(phase.artifact.path))]


def _scores(log: StepLog) -> list[float]:
    return [score for row in log.steps if (score := row.get(_SCORE)) is not None]
