"""Runs reward.functions on whole groups."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from sgpo_core.config.reward import AddedFunction
from sgpo_core.rewards.grade import Score
from sgpo_core.rewards.verifier import Verifier
from sgpo_core.rl.trajectory import Trajectory
from sgpo_core.stages.workers import Workers


class AddedFunctions:
    def __init__(self, workers: Workers, functions: Mapping[AddedFunction, Verifier], steps_planned: int = 1) -> None:
        self._steps_planned = steps_planned
        self._graders = {added: workers.grader(verifier) for added, verifier in functions.items()}

    def scored(self, groups: Sequence[Sequence[Trajectory]], steps_taken: int) -> list[list[Trajectory]]:
        started = [self._start(group, steps_taken) for group in groups]
        return [
            [
                replace(each, scores={name: own[place].result() if own else None for name, own in futures.items()})
                for place, each in enumerate(group)
            ]
            for group, futures in zip(groups, started, strict=True)
        ]

    def _start(self, group: Sequence[Trajectory], steps_taken: int) -> dict[str, Sequence[Future[Score]]]:
        source = group[0].problem.origin.source
        steps: dict[str, Any] = {"steps_taken": steps_taken, "steps_planned": self._steps_planned}
        return {
            added.label: grader.scores([replace(each.attempt, **steps) for each in group])
            if source in (added.sources or [source])
            else ()
            for added, grader in self._graders.items()
        }
