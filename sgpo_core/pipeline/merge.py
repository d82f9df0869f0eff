"""Merging: θ₀ + α(θ − θ₀) for a tuned model θ and its origin θ₀, and the scores of all three."""

from dataclasses import replace

from sgpo_core.errors import InputError
from sgpo_core.pipeline.reading import read_inputs
from sgpo_core.pipeline.run import up_to_training
from sgpo_core.pipeline.scoring import score
from sgpo_core.pipeline.setup import Setup
from sgpo_core.stages.cache import Cache
from sgpo_core.stages.merge import MergeStage, Search
from sgpo_core.stages.weights import Weights
from sgpo_core.store.records import Role

_SEARCHED_PROBLEMS = 32


def merge(setup: Setup, cache: Cache) -> Weights:
    settings, own, inputs = setup.settings, setup.settings.merge, read_inputs(setup, cache)
    untuned, tuned = _ends(setup, cache)
    calibration = replace(inputs.problems, limit=min(_SEARCHED_PROBLEMS, len(inputs.problems.frame)))
    alpha = Search(own, calibration, settings.sampling, setup.numerics) if own.alpha is None else own.alpha
    stage = MergeStage(untuned, tuned, alpha, settings.sampling.stop)
    merged = Weights(setup.model, cache.get(stage, Role(part="merge", name="merge")))
    for policy, weights in {"untuned": untuned, "tuned": tuned, "merged": merged}.items():
        score(setup, cache, inputs.benchmarks, weights, policy, None)
    return merged


def _ends(setup: Setup, cache: Cache) -> tuple[Weights, Weights]:
    if not (tuned := setup.other_model(setup.settings.merge.tuned)):
        final = up_to_training(setup, cache)
        return final.start or setup.base, final
    if tuned.tokenizer.get_vocab() != setup.model.tokenizer.get_vocab():
        raise InputError(f"merge.tuned = {tuned.name} has another tokenizer than {setup.model.name}.")
    return setup.base, Weights(tuned)
