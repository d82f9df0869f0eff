"""Tries users' reward functions, judges and episodes on a few of the model's own answers, before any long work."""

from collections import defaultdict
from contextlib import closing

from sgpo_core.errors import InputError
from sgpo_core.pipeline.reading import read_benchmarks, read_problems
from sgpo_core.pipeline.setup import Setup
from sgpo_core.rewards.grade import Failure, Verdict
from sgpo_core.rl.environment import Job
from sgpo_core.rl.roll_out import as_room_allows, roll_out
from sgpo_core.rl.trajectory import EpisodeRecord, Trajectory
from sgpo_core.rollout.sampler import sample_seeds
from sgpo_core.stages.added_functions import AddedFunctions
from sgpo_core.stages.cache import Cache
from sgpo_core.stages.grading import Grading
from sgpo_core.stages.problems import ProblemsStage
from sgpo_core.stages.subset import Subset

_PROBLEMS, _SAMPLES = 4, 2


def try_rewards(setup: Setup, cache: Cache, trains: bool) -> None:
    """On each source and benchmark that has been read."""
    functions = setup.added_functions if trains else {}
    are_benchmarks = {bool(own.role.benchmark) for own in cache.made.values() if own.kind == "problems"}
    training = read_problems(setup, cache) if False in are_benchmarks else None
    benchmarks = read_benchmarks(setup, cache).values() if True in are_benchmarks else ()
    chosen = [
        (part.stage, problems, problems.frame.filter(source=source)["problem_id"].head(_PROBLEMS))
        for problems in filter(None, (training, *benchmarks))
        for source, part in problems.sources.items()
        if part.stage.verifier.gives_numbers
        or part.stage.needs.tests == "streams"
        or problems.episodes
        or (functions and problems is training)
    ]
    trained_on = []
    for stage, problems, names in chosen:
        jobs = [Job(problems.problem(name), sample_seeds(0, "trial", 0, name, range(_SAMPLES))) for name in names]
        own = _sampled(setup, cache, jobs, problems)
        _check_episodes(cache, stage, [each.episode for group in own for each in group if each.episode])
        if doubt := cache.workers.grader(stage.verifier).doubt:
            cache.events.say(doubt)
        if stage.verifier.gives_numbers or stage.verifier.runs_programs:
            _check_verifier(cache, stage, [each for group in own for each in group])
        trained_on += own if problems is training else []
    scored = AddedFunctions(cache.workers, functions).scored(trained_on, 0)
    for added, verifier in functions.items() if scored else ():
        scores = [each.scores[added.label] for group in scored for each in group]
        errors = [score.message for score in scores if isinstance(score, Failure)]
        _refuse(errors, verifier.settings.max_failure_share * len(scores))
        if doubt := cache.workers.grader(verifier).doubt:
            cache.events.say(doubt)
        if set(scores) == {None}:
            cache.events.say(f"{verifier.label} returned None for all {len(scores)} answers of a trial.")


def one_episode(setup: Setup, cache: Cache) -> str:
    """Plays the first training problem, and says how that went."""
    problems = read_problems(setup, cache)
    [[played]] = _sampled(setup, cache, [Job(problems.problem(problems.frame["problem_id"][0]), [0])], problems)
    _refuse([*filter(None, [played.grade.error])], 0)
    turns, calls = (played.episode.turns, played.episode.tool_calls) if played.episode else (1, 0)
    return f"turns: {turns}, calls of tools: {calls}, tokens: {played.length}; verdict: {played.grade.verdict}"


def _sampled(setup: Setup, cache: Cache, jobs: list[Job], problems: Subset) -> list[list[Trajectory]]:
    workers, base, sampling = cache.workers, setup.base, setup.settings.sampling
    base.load(cache.shelf, workers)
    environment = Grading(workers, problems).environment(sampling.stop)
    # A benchmark's prompts leave room for its own limit only.
    max_tokens = min(sampling.max_tokens, setup.settings.eval_max_tokens)
    decoding = base.model.decoding(max_tokens, sampling.stop, sampling.temperature)
    groups: dict[Job, list[Trajectory]] = defaultdict(list)
    with closing(roll_out(as_room_allows(jobs), environment, workers.group.engines.queue, decoding)) as answered:
        for job, trajectory in answered:
            groups[job].append(trajectory)
    return [groups[job] for job in jobs]


def _check_episodes(cache: Cache, stage: ProblemsStage, episodes: list[EpisodeRecord]) -> None:
    failures = [own.outcome.message for own in episodes if isinstance(own.outcome, Failure)]
    _refuse(failures, stage.verifier.settings.max_failure_share * len(episodes))
    errors, calls = [error for own in episodes for error in own.tool_errors], sum(own.tool_calls for own in episodes)
    if errors and len(errors) == calls:
        cache.events.say(f"All {calls} calls of tools in a trial failed. The model was told: {errors[0][:300]}")


def _check_verifier(cache: Cache, stage: ProblemsStage, answers: list[Trajectory]) -> None:
    grades = [each.grade for each in answers if each.grade.verdict is not Verdict.CUT_OFF]
    _refuse([grade.error for grade in grades if grade.error], stage.verifier.settings.max_failure_share * len(grades))
    if not grades:
        cache.events.say(f"{stage.verifier.label} was not tried, since every answer of a trial was cut off.")
    if {grade.verdict for grade in grades} == {Verdict.NOT_APPLICABLE}:
        cache.events.say(f"{stage.verifier.label} returned None for all {len(grades)} answers of a trial.")


def _refuse(errors: list[str], tolerated: float) -> None:
    if len(errors) > tolerated:
        raise InputError(f"In a trial before the run, {errors[0]}")
