"""Gives each answer to the verifier of its problem's source."""

from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import Future

from sgpo_core.rewards.grade import Attempt, Grade
from sgpo_core.rewards.health import Health
from sgpo_core.stages.subset import Problems
from sgpo_core.stages.workspace import Workspace


class Grading:
    def __init__(self, workspace: Workspace, *sets: Problems) -> None:
        stages = (stage for problems in sets for stage in problems.sources.values())
        self._graders = {stage.name: workspace.grader(stage.verifier) for stage in stages}
        # Each on its own, or a large source would hide that a small one cannot be graded at all.
        self._health = {name: Health(grader.settings) for name, grader in self._graders.items()}

    def submit(self, attempt: Attempt) -> Future[Grade]:
        return self._graders[attempt.origin.stage].submit(attempt)

    def check(self, problems: Problems, graded: Iterable[tuple[str, Grade]]) -> None:
        """Adds these grades, each with its problem's id, to the record of their verifiers' health."""
        by_stage: dict[str, list[Grade]] = defaultdict(list)
        for problem_id, grade in graded:
            by_stage[problems.stage_of(problem_id).name].append(grade)
        for name, grades in by_stage.items():
            self._health[name].check(grades)
