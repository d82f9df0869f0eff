"""Gives a step's groups their rewards, where those are more than the verdicts."""

from dataclasses import replace
from math import isfinite
from statistics import fmean
from typing import Any

from sgpo_core.config.data import PromptSettings
from sgpo_core.errors import InputError, SgpoError
from sgpo_core.pipeline.model_source import ModelSource
from sgpo_core.pipeline.run import Run
from sgpo_core.pipeline.samples import completion_text
from sgpo_core.problems import messages_for
from sgpo_core.rewards.shaping import reward_of
from sgpo_core.rl.step import Step
from sgpo_core.training.groups import Group

_BARE = PromptSettings(template="{problem}")


class Shaper:
    def __init__(self, run: Run) -> None:
        self._run, self._engines, self._judge = run, run.engines(), run.reward_model
        self._folder = self._judge.with_weights() if self._judge else ""

    def shaped(self, groups: list[Group], problems: list[dict[str, Any]], step: Step) -> list[Group]:
        settings = self._run.settings
        if not (self._judge or settings.reward.shaping()):
            return groups
        scores = iter(self._model_scores(groups, problems, step))
        shaped = []
        for group in groups:
            # A group may be drawn in several rounds of one step.
            parts = [part for part in (*step.sampled, group) if part.problem_id == group.problem_id]
            rate = fmean(success for part in parts for success in part.successes)
            rewards = [
                reward_of(
                    settings.reward,
                    settings.sampling.max_tokens,
                    right=right,
                    tokens=len(rollout.tokens),
                    pass_rate=rate,
                    model_score=next(scores),
                )
                for rollout, right in zip(group.rollouts, group.successes, strict=True)
            ]
            shaped.append(replace(group, rewards=rewards))
        return shaped

    def _model_scores(self, groups: list[Group], problems: list[dict[str, Any]], step: Step) -> list[float]:
        asked = [(problem, each) for problem, group in zip(problems, groups, strict=True) for each in group.rollouts]
        if self._judge is None:
            return [0.0] * len(asked)
        tokenizer = self._run.model.tokenizer
        inputs = [_encode(self._judge, problem, completion_text(tokenizer, rollout)) for problem, rollout in asked]
        scores, flops = self._engines.judge(self._folder, inputs)
        if not all(map(isfinite, scores)):
            raise SgpoError(f"reward.model = {self._judge.name} gave a score that is not a finite number.")
        step.reward_model_flops += flops
        return scores


def _encode(judge: ModelSource, problem: dict[str, Any], completion: str) -> dict[str, list[int]]:
    """As a chat where the reward model has a template, and else as a pair of texts."""
    tokenizer = judge.tokenizer
    if tokenizer.chat_template:
        chat = [
            *messages_for(problem["problem"], problem["history"], _BARE),
            {"role": "assistant", "content": completion},
        ]
        encoded = tokenizer(
            tokenizer.apply_chat_template(chat, tokenize=False), add_special_tokens=False, verbose=False
        )
    else:
        encoded = tokenizer(problem["problem"], completion, verbose=False)
    if judge.context and (length := len(encoded["input_ids"])) > judge.context:
        raise InputError(
            f"reward.model = {judge.name} reads {judge.context} tokens, and a problem with its answer has {length}. "
            "Lower sampling.max_tokens or data.max_prompt_tokens."
        )
    return {name: encoded[name] for name in ("input_ids", "token_type_ids") if name in encoded}
