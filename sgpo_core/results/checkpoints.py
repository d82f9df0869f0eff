"""Chooses among the weights that a run kept."""

from statistics import fmean

from sgpo_core.errors import InputError
from sgpo_core.results.results import Results
from sgpo_core.stages.made import Made


def checkpoint_of(run: Results, checkpoint: str) -> tuple[int, Made]:
    """Its step, and the stage that gave its weights."""
    return _best_step(run) if checkpoint == "best" else (run.phases[-1].facts["last_step"], run.last)


def _best_step(run: Results) -> tuple[int, Made]:
    """Among those whose weights are stored. Of equal scores the earliest wins, as it did in training."""
    say, last = run.shelf.store.say, run.phases[-1].facts["last_step"]
    steps = sorted({own.scored.role.step or 0 for own in run.evaluations if own.policy == "step"})
    if not steps:
        raise InputError("This run has no scores along the way to choose a best step by. Train with eval.every.")
    candidates = [(step, run.weights_at(step), run.scored("step", step)) for step in steps]
    candidates += [(last, run.last, final)] if (final := run.scored("final")) else []
    means = [(fmean(own.score["avg"] for own in scored.values()), step, made) for step, made, scored in candidates]
    ranked = sorted(means, key=lambda own: -own[0])
    stored = (own for own in ranked if run.shelf.find("weights", own[2].identity()))
    if not (best := next(stored, None)):
        raise InputError("The store no longer has the weights of any step that this run scored.")
    if best[0] < ranked[0][0]:
        say(
            f"Step {ranked[0][1]} scored higher, but its weights were not kept. `sgpo run --redo train` with "
            "checkpoints.keep_best keeps them."
        )
    if (base := [own.score["avg"] for own in run.scored("base").values()]) and best[0] <= fmean(base):
        say(f"Even the best step, {best[1]}, scores no higher than the base model's {fmean(base):.3f}.")
    return best[1], best[2]
