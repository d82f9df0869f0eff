"""Turns a step's verdicts into its rewards, once all that scores them is seen to be healthy."""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from math import isfinite
from typing import Any

from sgpo_core.config.prompt import PromptSettings
from sgpo_core.config.reward import RewardSettings, VerifierSettings
from sgpo_core.errors import InputError, SgpoError
from sgpo_core.problems import messages_for
from sgpo_core.problems.prompts.template import templated
from sgpo_core.rewards.grade import Failure, Grade, Score, Verdict
from sgpo_core.rewards.health import Health
from sgpo_core.rl.step import Step
from sgpo_core.rl.trajectory import Trajectory
from sgpo_core.stages.added_functions import AddedFunctions
from sgpo_core.stages.model_source import ModelSource
from sgpo_core.stages.subset import Subset

_BARE = PromptSettings(template="{problem}")
# A function's health is judged on this many of the latest answers, since one step may have only a few.
_RECENT_GRADES = 2048


def rewards_of(
    trajectory: Trajectory, settings: RewardSettings, max_tokens: int, pass_rate: float, model_score: float
) -> dict[str, float]:
    """The terms of a training reward, by name and with their weights."""
    rewards = {"verifier": settings.verifier_weight * trajectory.grade.reward}
    for added in settings.functions:
        score = trajectory.scores[added.label]
        # None adds nothing, and a rollout with a failure is not trained on.
        rewards[f"reward/{added.label}"] = added.weight * score if isinstance(score, float) else 0.0
    # The limit holds for each call, and calls that continue one another share a context.
    longest = min(trajectory.longest, max_tokens)
    if settings.length_weight:
        strength = settings.length_weight * (pass_rate if settings.length_by_ease else 1)
        rewards["length"] = -strength * longest / max_tokens if trajectory.right else 0.0
    if settings.model:
        rewards["model"] = settings.model_weight * model_score
    if span := settings.overlong_tokens:
        # DAPO's: nothing until `span` tokens before the limit, then rising evenly to 1.
        rewards["overlong"] = -settings.overlong_weight * (max(0, longest - (max_tokens - span)) / span)
    return rewards


@dataclass(frozen=True)
class Shaper:
    settings: RewardSettings
    max_tokens: int
    problems: Subset
    functions: AddedFunctions
    reward_model: ModelSource | None
    score: Callable[[str, Sequence[dict[str, list[int]]]], tuple[list[float], int]]
    """Runs the reward model in this folder on the engines."""
    _recent: dict[str, deque[Grade]] = field(default_factory=lambda: defaultdict(lambda: deque(maxlen=_RECENT_GRADES)))

    def __call__(self, groups: list[list[Trajectory]], step: Step) -> list[list[Trajectory]]:
        groups = self.functions.scored([_with_floor(group) for group in groups], step.number - 1)
        drawn = [each for group in groups for each in group]
        for source, part in self.problems.sources.items():
            grades = [each.grade for each in drawn if each.problem.origin.source == source]
            self._check_health(source, part.stage.verifier.settings, grades)
        for added in self.settings.functions:
            grades = [_as_grade(each.scores[added.label]) for each in drawn]
            self._check_health(f"reward/{added.label}", self.settings, grades)
        scores, earlier, shaped = iter(self._model_scores(drawn, step)), step.trajectories, []
        for group in groups:
            # A group may be drawn in several rounds of one step.
            known = (*earlier, *group) if self.settings.length_by_ease else ()
            own = [each.right for each in known if each.judged and each.problem.id == group[0].problem.id]
            pass_rate = sum(own) / max(len(own), 1)
            rewards = (rewards_of(each, self.settings, self.max_tokens, pass_rate, next(scores)) for each in group)
            shaped.append([replace(each, rewards=next(rewards)) for each in group])
        return shaped

    def _check_health(self, name: str, settings: VerifierSettings, grades: list[Grade]) -> None:
        Health(settings).check([*self._recent[name], *grades])
        self._recent[name].extend(grades)

    def _model_scores(self, drawn: list[Trajectory], step: Step) -> list[float]:
        if self.reward_model is None:
            return [0.0] * len(drawn)
        inputs = [_encode(self.reward_model, self.problems.row(each.problem.id), each.text) for each in drawn]
        scores, flops = self.score(self.reward_model.with_weights(), inputs)
        if not all(map(isfinite, scores)):
            raise SgpoError(f"reward.model = {self.reward_model.name} gave a score that is not a finite number.")
        step.reward_model_flops += flops
        return scores


def _with_floor(group: list[Trajectory]) -> list[Trajectory]:
    """An answer that the verifier never scored earns no more than one that it did, or running on would pay."""
    unscored = (Verdict.CUT_OFF, Verdict.TIMEOUT)
    floor = min((each.grade.reward for each in group if each.judged), default=0.0)
    verdicts = {each.grade.verdict for each in group}
    if Verdict.NOT_APPLICABLE in verdicts and not verdicts & {Verdict.RIGHT, Verdict.WRONG}:
        return [each.with_grade(Grade(Verdict.NOT_APPLICABLE, None)) if each.judged else each for each in group]
    return [
        each.with_grade(replace(each.grade, score=floor)) if each.grade.verdict in unscored else each for each in group
    ]


def _as_grade(score: Score) -> Grade:
    """For counting failures."""
    return Grade(Verdict.ERROR, None, score.message) if isinstance(score, Failure) else Grade(Verdict.RIGHT, None)


def _encode(model: ModelSource, problem: dict[str, Any], completion: str) -> dict[str, list[int]]:
    """As a chat where the reward model has a template, and else as a pair of texts."""
    tokenizer = model.tokenizer
    if tokenizer.chat_template:
        chat = [
            *messages_for(problem["problem"], problem["history"], _BARE),
            {"role": "assistant", "content": completion},
        ]
        encoded = tokenizer(templated(tokenizer, chat), add_special_tokens=False, verbose=False)
    else:
        encoded = tokenizer(problem["problem"], completion, verbose=False)
    if model.context and (length := len(encoded["input_ids"])) > model.context:
        raise InputError(
            f"reward.model = {model.name} reads {model.context} tokens, and a problem with its answer has {length}. "
            "Lower sampling.max_tokens or data.max_prompt_tokens."
        )
    return {name: encoded[name] for name in ("input_ids", "token_type_ids") if name in encoded}
