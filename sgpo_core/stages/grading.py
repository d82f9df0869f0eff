"""Gives each answer to the verifier of its problem's source, in the environment in which the problem is played."""

from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import Future
from copy import deepcopy
from functools import lru_cache
from typing import Any

from sgpo_core.episodes.chat_format import ChatFormat
from sgpo_core.episodes.environment import Episodes
from sgpo_core.rewards.grade import Attempt, Grade
from sgpo_core.rewards.health import Health
from sgpo_core.rl.environment import Environment, OneAnswer
from sgpo_core.stages.model_source import ModelSource
from sgpo_core.stages.subset import Subset
from sgpo_core.stages.workers import Workers


class Grading:
    def __init__(self, workers: Workers, *sets: Subset) -> None:
        """The sets have the same controllers."""
        self._first = sets[0]
        self._stages = {part.made.role.name: part.stage for problems in sets for part in problems.parts}
        self._graders = {name: workers.grader(stage.verifier) for name, stage in self._stages.items()}
        # Each on its own, or a large source would hide that a small one cannot be graded at all.
        self._health = {name: Health(grader.settings) for name, grader in self._graders.items()}

    def submit(self, attempt: Attempt) -> Future[Grade]:
        return self._graders[attempt.origin.stage].submit(attempt)

    def check(self, problems: Subset, graded: Iterable[tuple[str, Grade]]) -> None:
        """Adds these grades, each with its problem's id, to the record of their verifiers' health."""
        by_stage: dict[str, list[Grade]] = defaultdict(list)
        for problem_id, grade in graded:
            by_stage[problems.part_of(problem_id).made.role.name].append(grade)
        for name, grades in by_stage.items():
            self._health[name].check(grades)

    def environment(self, stop: tuple[str, ...]) -> Environment:
        problems = self._first
        model, spec = problems.model, problems.environment
        if not problems.episodes:
            return OneAnswer(model.tokenizer, self.submit)
        chats = {
            name: ChatFormat(_own_tokenizer(model), spec.schemas, own.needs.prompt.template_args, model.stop_ids(stop))
            for name, own in self._stages.items()
        }
        controllers = [spec.controller(named) for named in problems.controllers or ["direct"]]
        return Episodes(
            spec, controllers, chats, problems.parts[0].stage.max_prompt_tokens, self.submit, model.stop_strings
        )


@lru_cache(maxsize=1)
def _own_tokenizer(model: ModelSource) -> Any:
    """Episodes use it on their own thread, and a fast tokenizer cannot be shared between two."""
    return deepcopy(model.tokenizer)
