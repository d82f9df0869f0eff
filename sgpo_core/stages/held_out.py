"""Held-out scores along the way. Each is told as soon as it is made, and the best step's weights are kept."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from math import inf
from statistics import fmean
from typing import Any

from sgpo_core.stages.cache import Cache
from sgpo_core.stages.grades import ScoresStage, read_score
from sgpo_core.stages.made import Made
from sgpo_core.stages.samples import SamplesStage
from sgpo_core.stages.states import step_key
from sgpo_core.stages.weights import Weights
from sgpo_core.store.records import Role

Scores = Sequence[dict[str, Any]]
"""One for each benchmark."""


def scoring_roles(benchmark: str, samples: SamplesStage, policy: str, step: int | None) -> tuple[Role, Role]:
    """Of its samples and of its scores."""
    name = f"evaluate-{policy}{step if policy == 'step' else ''}-{benchmark}"
    source = samples.problems.parts[0].made.role.source
    role = Role(part="evaluate", name=name, source=source, benchmark=benchmark, policy=policy, step=step)
    return role.model_copy(update={"name": f"{name}-samples"}), role


def describe_scores(policy: str, scores: Scores) -> str:
    each = ", ".join(f"{own['avg']:.3f} on {own['benchmark']}" for own in scores)
    return f"{policy}: held-out avg@{scores[0]['k']} is {each}."


def has_stalled(scores: Sequence[float], patience: int) -> bool:
    """At any time so far, so that a run which resumes ends where it would have ended."""
    best = list(accumulate(scores, max))
    return any(earlier == later for earlier, later in zip(best, best[patience:], strict=False))


class HeldOut:
    """A step can be scored only while the engines hold its weights, or if its samples are stored."""

    def __init__(
        self,
        cache: Cache,
        benchmarks: Mapping[str, SamplesStage],
        is_due: Callable[[int], bool],
        patience: int | None,
        keeps_best: bool,
        insists: bool,
    ) -> None:
        """`benchmarks` sample from the weights that training starts with."""
        self._cache, self._benchmarks, self.is_due = cache, benchmarks, is_due
        self._patience, self._keeps_best = patience, keeps_best
        self.insists = insists or bool(patience)
        """Whether a phase must be trained again for the score of a step that it passed without one."""
        self.best: str | None = None
        """The key of the best weights that are stored."""
        self.scored: dict[int, Weights] = {}
        self.missed: list[int] = []
        self._means: dict[int, float] = {}
        self._best_mean = -inf
        self._known: dict[str, Scores] = {}

    def can_score(self, phase: str, steps: Iterable[int]) -> bool:
        return all(self._is_at_hand(self._weights(phase, step)) for step in filter(self.is_due, steps))

    def has_stalled(self, phase: str, steps: range) -> bool:
        """By the last of these steps, which are the phase's from its first on."""
        if not self._patience:
            return False
        earlier = [mean for step, mean in self._means.items() if step < steps.start and self.is_due(step)]
        own = (self._scores(self._weights(phase, step), step) for step in filter(self.is_due, steps))
        return has_stalled([*earlier, *(_mean(scores) for scores in own if scores)], self._patience)

    def catch_up(self, phase: str, steps: Iterable[int]) -> Iterator[tuple[str, str | None]]:
        """Scores these steps in order. For each new best, it yields the key of its weights and that of the beaten."""
        shelf = self._cache.shelf
        for step in (step for step in steps if step not in self._means and step not in self.missed):
            weights = self._weights(phase, step)
            is_stored = shelf.store.path("weights", key := weights.identity()).is_dir()
            # The best step of a run that looked at other steps still counts.
            if not (self.is_due(step) or (is_stored and self._is_sampled(weights))):
                continue
            if not self._is_at_hand(weights):
                self.missed.append(step)
                continue
            self.scored[step] = weights
            if scores := self._scores(weights, step):
                self._tell(step, scores)
                is_kept = self._keeps_best and (is_stored or self._cache.workers.group.holds(key))
                if is_kept and self._means[step] > self._best_mean:
                    beaten, self.best, self._best_mean = self.best, key, self._means[step]
                    shelf.keep("weights", key)
                    yield key, beaten

    def _tell(self, step: int, scores: Scores) -> None:
        self._means[step] = _mean(scores)
        if not self._cache.shelf.is_dry:
            self._cache.events.say(describe_scores(f"Step {step}", scores))
            for own in scores:
                self._cache.trackers.scores(own["benchmark"], step, own)

    def _weights(self, phase: str, step: int) -> Weights:
        role, start = Role(part="train", name=f"step {step}"), next(iter(self._benchmarks.values())).policy
        return Weights(start.model, Made(role, "phase", step_key(phase, step), None), start=start)

    def _is_sampled(self, weights: Weights) -> bool:
        return all(replace(own, policy=weights).is_drawn(self._cache.shelf) for own in self._benchmarks.values())

    def _is_at_hand(self, weights: Weights) -> bool:
        return self._cache.workers.group.holds(weights.identity()) or self._is_sampled(weights)

    def _scores(self, weights: Weights, step: int) -> Scores:
        """A dry run may get none."""
        if (key := weights.identity()) not in self._known:
            made = []
            for benchmark, own in self._benchmarks.items():
                sampled, scored = scoring_roles(benchmark, own, "step", step)
                samples = self._cache.on_the_way(replace(own, policy=weights), sampled)
                made.append(self._cache.on_the_way(ScoresStage(samples, own.problems), scored))
            self._known[key] = [*map(read_score, made)] if all(own.found for own in made) else []
        return self._known[key]


def _mean(scores: Scores) -> float:
    return fmean(own["avg"] for own in scores)
