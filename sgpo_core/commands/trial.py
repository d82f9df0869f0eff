"""Tries users' reward functions, judges and episodes on a few of the model's own answers, before any long work."""

from collections import defaultdict
from contextlib import closing

from sgpo_core.errors import InputError
from sgpo_core.rewards.grade import Failure, Verdict
from sgpo_core.rl.environment import Job
from sgpo_core.rl.roll_out import as_room_allows, roll_out
from sgpo_core.rl.trajectory import EpisodeRecord, Trajectory
from sgpo_core.rollout.sampler import sample_seeds
from sgpo_core.stages.added_functions import AddedFunctions
from sgpo_core.stages.dag import Pipeline
from sgpo_core.stages.environments import environment_for
from sgpo_core.stages.grading import Grading
from sgpo_core.stages.problems import ProblemsStage
from sgpo_core.stages.subset import Problems

_PROBLEMS, _SAMPLES = 4, 2


def try_rewards(pipeline: Pipeline, trains: bool) -> None:
    """On each source and benchmark that has been read."""
    functions = pipeline.specs.added_functions if trains else {}
    sets = [own for own in (pipeline.train_problems, *pipeline.benchmarks.values()) if own]
    chosen = [
        (stage, problems, problems.frame.filter(source=source)["problem_id"].head(_PROBLEMS))
        for problems in sets
        for source, stage in problems.sources.items()
        if stage.verifier.gives_numbers
        or stage.needs.tests == "streams"
        or problems.environment()
        or (functions and problems is pipeline.train_problems)
    ]
    trained_on = []
    for stage, problems, names in chosen:
        jobs = [Job(problems.problem(name), sample_seeds(0, "trial", 0, name, range(_SAMPLES))) for name in names]
        own = _sampled(pipeline, jobs, problems)
        _check_episodes(pipeline, stage, [each.episode for group in own for each in group if each.episode])
        if doubt := pipeline.workspace.grader(stage.verifier).doubt:
            pipeline.workspace.events.say(doubt)
        if stage.verifier.gives_numbers or stage.verifier.runs_programs:
            _check_verifier(pipeline, stage, [each for group in own for each in group])
        trained_on += own if problems is pipeline.train_problems else []
    scored = AddedFunctions(pipeline.workspace, functions).scored(trained_on, 0)
    for added, verifier in functions.items() if scored else ():
        scores = [each.scores[added.label] for group in scored for each in group]
        errors = [score.message for score in scores if isinstance(score, Failure)]
        _refuse(errors, verifier.settings.max_failure_share * len(scores))
        if set(scores) == {None}:
            pipeline.workspace.events.say(f"{verifier.label} returned None for all {len(scores)} answers of a trial.")


def _sampled(pipeline: Pipeline, jobs: list[Job], problems: Problems) -> list[list[Trajectory]]:
    workers, base, sampling = pipeline.workspace.workers, pipeline.specs.base(), pipeline.settings.sampling
    workers.have_weights(base.key, base.files)
    environment = environment_for(Grading(pipeline.workspace, problems), sampling.stop, problems)
    # A benchmark's prompts leave room for its own limit only.
    max_tokens = min(sampling.max_tokens, pipeline.settings.eval_max_tokens)
    decoding = base.model.decoding(max_tokens, sampling.stop, sampling.temperature)
    groups: dict[Job, list[Trajectory]] = defaultdict(list)
    with closing(roll_out(as_room_allows(jobs), environment, workers.engines.queue, decoding)) as answered:
        for job, trajectory in answered:
            groups[job].append(trajectory)
    return [groups[job] for job in jobs]


def _check_episodes(pipeline: Pipeline, stage: ProblemsStage, episodes: list[EpisodeRecord]) -> None:
    failures = [own.outcome.message for own in episodes if isinstance(own.outcome, Failure)]
    _refuse(failures, stage.verifier.settings.max_failure_share * len(episodes))
    errors, calls = [error for own in episodes for error in own.tool_errors], sum(own.tool_calls for own in episodes)
    if errors and len(errors) == calls:
        pipeline.workspace.events.say(
            f"All {calls} calls of tools in a trial failed. The model was told: {errors[0][:300]}"
        )


def _check_verifier(pipeline: Pipeline, stage: ProblemsStage, answers: list[Trajectory]) -> None:
    grades = [each.grade for each in answers if each.grade.verdict is not Verdict.CUT_OFF]
    tolerated = stage.verifier.settings.max_failure_share * len(grades)
    # A verifier that is called by position may count on its stray errors being tolerated.
    _refuse(
        [grade.error for grade in grades if grade.error],
        max(tolerated, len(grades) - 1) if stage.needs.gold and tolerated else tolerated,
    )
    if not grades:
        pipeline.workspace.events.say(
            f"{stage.verifier.label} was not tried, since every answer of a trial was cut off."
        )
    if {grade.verdict for grade in grades} == {Verdict.NOT_APPLICABLE}:
        pipeline.workspace.events.say(f"{stage.verifier.label} returned None for all {len(grades)} answers of a trial.")


def _refuse(errors: list[str], tolerated: float) -> None:
    if len(errors) > tolerated:
        raise InputError(f"In a trial before the run, {errors[0]}")
