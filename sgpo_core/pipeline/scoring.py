"""Scores weights on the benchmarks."""

from sgpo_core.pipeline.reading import Benchmarks
from sgpo_core.pipeline.setup import Setup
from sgpo_core.stages.cache import Cache
from sgpo_core.stages.grades import ScoresStage, read_score
from sgpo_core.stages.held_out import describe_scores, scoring_roles
from sgpo_core.stages.samples import SamplesStage, Sampling
from sgpo_core.stages.weights import Weights


def benchmark_samples(setup: Setup, benchmarks: Benchmarks, policy: Weights) -> dict[str, SamplesStage]:
    settings, own = setup.settings, setup.settings.eval
    how = own.samples, own.seed, settings.eval_max_tokens, own.temperature, own.top_p
    sampling, stages = Sampling("evaluate", *how, settings.sampling.stop, setup.numerics), {}
    for name, problems in benchmarks.items():
        beside = [other for other in benchmarks.values() if other.controllers == problems.controllers]
        beside.remove(problems)
        stages[name] = SamplesStage(
            policy, sampling, problems, beside=beside, shard_problems=settings.resources.shard_problems
        )
    return stages


def score(setup: Setup, cache: Cache, benchmarks: Benchmarks, weights: Weights, policy: str, step: int | None) -> None:
    """`policy` is what these weights are to the run, such as base or final."""
    scores = []
    for benchmark, stage in benchmark_samples(setup, benchmarks, weights).items():
        sampled, scored = scoring_roles(benchmark, stage, policy, step)
        evaluation = cache.get(ScoresStage(cache.get(stage, sampled), stage.problems), scored)
        scores += [read_score(evaluation)] if evaluation.found and not cache.shelf.is_dry else []
    for own in scores if step is not None else ():
        cache.trackers.scores(own["benchmark"], own["step"], own)
    if scores and policy != "step":
        cache.events.say(describe_scores(f"The {policy} model", scores))
