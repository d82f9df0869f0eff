"""Samples and scores the groups of a training step."""

from concurrent.futures import Future
from contextlib import closing
from time import perf_counter
from typing import Any

from sgpo_core.pipeline.problems import Problems
from sgpo_core.pipeline.run import Run
from sgpo_core.pipeline.samples import completion_text
from sgpo_core.pipeline.shaping import Shaper
from sgpo_core.rewards import Attempt, Grade, Verdict
from sgpo_core.rl.step import Step
from sgpo_core.rl.strategies.sources import Draw
from sgpo_core.rollout.sampler import Decoding, Request, Rollout, sample_seeds
from sgpo_core.training.groups import Group

# The verifier's health is judged on this many of the latest answers, since one step may have only a few.
_RECENT_GRADES = 2048


class Collector:
    def __init__(self, run: Run, problems: Problems) -> None:
        """It may then be called from another thread, where nothing may start engines or graders."""
        self._run, self._problems, self._engines, self._grader = run, problems, run.engines(), run.grader
        sampling = run.settings.sampling
        self._decoding = Decoding(sampling.max_tokens, run.model.stop_ids(sampling.stop), sampling.temperature)
        self._shaper = Shaper(run)
        self._recent: list[Grade] = []

    def __call__(self, draws: list[Draw], step: Step) -> list[Group]:
        run, started = self._run, perf_counter()
        problems = [self._problems.row(draw.problem_id) for draw in draws]
        requests = [self._request(draw, problem, step.number) for draw, problem in zip(draws, problems, strict=True)]
        drawn: list[dict[int, tuple[Rollout, Future[Grade]]]] = [{} for _ in draws]
        with closing(self._engines.sample(requests, self._decoding)) as rollouts:
            for rollout in rollouts:
                problem, text = problems[rollout.request], completion_text(run.model.tokenizer, rollout)
                grade = self._grader.submit(Attempt(text, problem["answer"], rollout.finished, problem["columns"]))
                drawn[rollout.request][rollout.index] = rollout, grade
            sampled = perf_counter()
            graded = [[(rollout, grade.result()) for _, (rollout, grade) in sorted(group.items())] for group in drawn]

        grades = [grade for group in graded for _, grade in group]
        self._recent = self._recent[-_RECENT_GRADES:] + grades
        self._grader.check(self._recent)
        step.grading_failures += sum(grade.verdict in (Verdict.TIMEOUT, Verdict.ERROR) for grade in grades)
        groups = [_group(problem, group) for problem, group in zip(problems, graded, strict=True)]
        groups = self._shaper.shaped(groups, problems, step)
        step.seconds["sample"] += sampled - started
        step.seconds["score"] += perf_counter() - sampled
        return groups

    def _request(self, draw: Draw, problem: dict[str, Any], step: int) -> Request:
        indices = range(draw.first_index, draw.first_index + draw.size)
        seeds = sample_seeds(self._run.settings.seed, "train", step, draw.problem_id, indices)
        return Request(problem["prompt_ids"], seeds)


def _group(problem: dict[str, Any], graded: list[tuple[Rollout, Grade]]) -> Group:
    successes = [grade.verdict is Verdict.RIGHT for _, grade in graded]
    unjudged = frozenset(index for index, (_, grade) in enumerate(graded) if grade.verdict is Verdict.ERROR)
    rollouts, rewards = [rollout for rollout, _ in graded], [float(success) for success in successes]
    return Group(problem["problem_id"], problem["prompt_ids"], rollouts, rewards, successes, unjudged)
