"""The whole method, and each of its stages with what it needs."""

from collections.abc import Callable

from sgpo_core.pipeline.profiling import Planned, make_plan, profile
from sgpo_core.pipeline.reading import Inputs, read_inputs, read_problems
from sgpo_core.pipeline.scoring import score
from sgpo_core.pipeline.setup import Setup
from sgpo_core.pipeline.training import IsDue, Trained, fine_tune, starting_weights, train
from sgpo_core.stages.cache import Cache
from sgpo_core.stages.weights import Weights


def run(setup: Setup, cache: Cache, looks: Callable[[Planned], IsDue] | None = None) -> Weights:
    """Returns the final weights. `looks` chooses the steps to score from the plan, in place of eval.every."""
    inputs = read_inputs(setup, cache)
    base = starting_weights(setup, cache, inputs.pairs_before)
    planned = make_plan(setup, cache, inputs, base)
    score(setup, cache, inputs.benchmarks, base, "base", 0)
    trained = train(setup, cache, inputs, planned, base, looks(planned) if looks else None)
    final = fine_tune(setup, cache, inputs.pairs_after, trained.weights)
    _score_the_trained(setup, cache, inputs, trained, final)
    return final


def up_to_profile(setup: Setup, cache: Cache) -> None:
    """Only a warm start needs the benchmarks, to keep them out of its pairs."""
    pairs = read_inputs(setup, cache).pairs_before if setup.settings.sft.before else None
    profile(setup, cache, read_problems(setup, cache), starting_weights(setup, cache, pairs))


def up_to_plan(setup: Setup, cache: Cache) -> None:
    inputs = read_inputs(setup, cache)
    profiles = setup.strategy.profiles and not setup.settings.plan.table
    make_plan(setup, cache, inputs, starting_weights(setup, cache, inputs.pairs_before) if profiles else None)


def up_to_training(setup: Setup, cache: Cache) -> Weights:
    return _train(setup, cache, read_inputs(setup, cache))[2]


def up_to_scores(setup: Setup, cache: Cache) -> None:
    """Nothing is sampled until the training is seen to be there."""
    base, trained, final = _train(setup, cache, inputs := read_inputs(setup, cache))
    score(setup, cache, inputs.benchmarks, base, "base", 0)
    _score_the_trained(setup, cache, inputs, trained, final)


def _train(setup: Setup, cache: Cache, inputs: Inputs) -> tuple[Weights, Trained, Weights]:
    base = starting_weights(setup, cache, inputs.pairs_before)
    trained = train(setup, cache, inputs, make_plan(setup, cache, inputs, base), base)
    return base, trained, fine_tune(setup, cache, inputs.pairs_after, trained.weights)


def _score_the_trained(setup: Setup, cache: Cache, inputs: Inputs, trained: Trained, final: Weights) -> None:
    if held_out := trained.held_out:
        for step, weights in held_out.scored.items():
            score(setup, cache, inputs.benchmarks, weights, "step", step)
        if held_out.missed:
            cache.events.say(
                f"{len(held_out.missed)} steps up to step {held_out.missed[-1]} have no held-out score, since they "
                "were trained before it was asked for. `--redo train` takes them again."
            )
    score(setup, cache, inputs.benchmarks, final, "final", trained.step)
