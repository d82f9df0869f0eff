"""Held-out scores along the way: each is told as soon as it is made, and the best step's weights are kept."""

from collections.abc import Callable, Iterable, Sequence
from math import inf
from statistics import fmean
from typing import Any

from sgpo_core.stages.states import step_key
from sgpo_core.stages.training import TrainingStage
from sgpo_core.stages.workspace import Workspace

Scores = Sequence[dict[str, Any]]
"""One for each benchmark."""


class HeldOut:
    def __init__(self, workspace: Workspace, keeps_best: bool) -> None:
        self._workspace, self._keeps_best = workspace, keeps_best
        self.means: dict[int, float] = {}
        """By step."""
        self._best: str | None = None

    def catch_up(
        self, steps: Iterable[tuple[TrainingStage, int]], score: Callable[[TrainingStage, int], Scores], now: int | None
    ) -> None:
        """On these steps in order, cached and resumed ones included. The learner has the weights of step `now`."""
        for stage, step in steps:
            if step not in self.means:
                mean = fmean(own["avg"] for own in self._told(step, score(stage, step)))
                if self._keeps_best and mean > max(self.means.values(), default=-inf):
                    self._keep(stage, step, step == now)
                self.means[step] = mean

    def _told(self, step: int, scores: Scores) -> Scores:
        self._workspace.events.say(describe(f"Step {step}", scores))
        for own in scores:
            self._workspace.trackers.scores(own["benchmark"], step, own)
        return scores

    def _keep(self, stage: TrainingStage, step: int, is_now: bool) -> None:
        workspace, beaten, self._best = self._workspace, self._best, step_key(stage.key, step)

        def evict() -> None:
            if beaten:
                workspace.lease.evict("weights", beaten)

        workspace.keep("weights", self._best)
        if is_now:
            stage.states.save_step(step, evict)
        else:
            evict()


def describe(policy: str, scores: Scores) -> str:
    each = ", ".join(f"{own['avg']:.3f} on {own['benchmark']}" for own in scores)
    return f"{policy}: held-out avg@{scores[0]['k']} is {each}."
