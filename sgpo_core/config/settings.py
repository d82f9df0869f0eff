"""Everything that a recipe can set."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

from pydantic import Field, NonNegativeInt, PositiveInt, ValidationError, model_validator

from sgpo_core.config.data import GYM, DataSettings, ProblemSource, Texts
from sgpo_core.config.environment import EnvironmentSettings
from sgpo_core.config.logging import LogSettings
from sgpo_core.config.merge import MergeSettings
from sgpo_core.config.plan import ABLATIONS, PlanSettings
from sgpo_core.config.prompt import PromptSettings
from sgpo_core.config.resources import CheckpointSettings, ResourceSettings
from sgpo_core.config.reward import RewardSettings, VerifierSettings
from sgpo_core.config.secrets import refuse_secrets
from sgpo_core.config.section import Section
from sgpo_core.config.strategies import STRATEGIES
from sgpo_core.config.supervised import DistillSettings, SupervisedSettings
from sgpo_core.config.teacher import TeacherSettings
from sgpo_core.config.train import BASELINE_FREE, TrainSettings

_Given = dict[str, Any]

_ON_POLICY = ("ppo", "m2po")
"""The objectives that need samples of the policy itself: for its values, or to measure how far it has drifted."""


@contextmanager
def _explaining(where: str) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        first = error.errors()[0]
        unknown = first["type"] == "extra_forbidden"
        cause = "a source has no such setting" if unknown else first["msg"].removeprefix("Value error, ")
        raise ValueError(f"{'.'.join([where, *map(str, first['loc'])])}: {cause}") from None


def _are_tables(*values: object) -> bool:
    return all(isinstance(value, dict) for value in values)


def _taught_plan(plan: _Given, train: _Given, teacher: _Given, reward: _Given) -> _Given:
    """The defaults with a teacher, whose signal needs no groups and is strongest where the policy fails."""
    if plan.get("strategy", "online") != "online" or plan.keys() & ABLATIONS:
        return {}
    if teacher.get("problems") == "unsolved" or plan.keys() & {"strategy", "table"}:
        return {"alpha": 1}
    wants_rewards = "objective" in train or reward.keys() - VerifierSettings.model_fields.keys()
    return {"strategy": "grpo"} | ({} if wants_rewards else {"group_size": 1})


class SamplingSettings(Section):
    max_tokens: PositiveInt = 1024
    """The longest answer, in profiling and training."""
    temperature: float = Field(default=1.0, gt=0)
    """In profiling and training. There is no top-p here, since it would bias the policy's ratio."""
    stop: Texts = ()
    """Tokens or longer strings that end an answer, beside the model's own EOS tokens."""


class ProfileSettings(Section):
    samples: int = Field(default=8, ge=2)
    """Samples per problem."""
    seed: NonNegativeInt = 0
    """Apart from `seed`, so that runs with different seeds share a profile."""


class EvalSettings(Section):
    samples: PositiveInt = 16
    """Samples per problem: the k of avg@k."""
    limit: PositiveInt | None = None
    """Evaluate on at most this many problems of each benchmark."""
    max_tokens: PositiveInt | None = None
    """The longest answer. Unset: `sampling.max_tokens`."""
    temperature: float = Field(default=1.0, ge=0)
    """With 0, each problem gets one answer, made of the likeliest tokens."""
    top_p: float = Field(default=0.7, gt=0, le=1)
    """The share of the probability that is sampled from."""
    seed: NonNegativeInt = 0
    """Apart from `seed`, so that runs share the base model's scores."""
    every: PositiveInt | None = None
    """Also evaluate after every so many training steps."""
    patience: PositiveInt | None = None
    """Stop training after this many evaluations in a row without a new best mean score."""

    @model_validator(mode="before")
    @classmethod
    def _once_if_greedy(cls, given: object) -> object:
        if isinstance(given, dict) and given.get("temperature") == 0:
            return given | {"samples": 1, "top_p": 1}
        return given


class Settings(Section):
    name: str | None = Field(default=None, pattern=r"^\S(.{0,98}\S)?$")
    """What to call this run in `sgpo runs`, the Prefect UI and the report. It changes no result."""
    model: str = Field(default="HuggingFaceTB/SmolLM2-135M-Instruct", min_length=1)
    """A folder, a finished run, or a name on the Hugging Face hub with an optional `@revision`."""
    continues: str | None = Field(default=None, min_length=1)
    """The run whose weights and optimizer state training goes on from. `sgpo run --from` sets it."""
    trust_remote_code: bool = False
    """Allow a model to run its own code."""
    seed: NonNegativeInt = 0
    """Governs the plan and training."""
    data: DataSettings = DataSettings()
    prompt: PromptSettings = PromptSettings()
    sampling: SamplingSettings = SamplingSettings()
    reward: RewardSettings = RewardSettings()
    environment: EnvironmentSettings = EnvironmentSettings()
    profile: ProfileSettings = ProfileSettings()
    plan: PlanSettings = PlanSettings()
    train: TrainSettings = TrainSettings()
    teacher: TeacherSettings = TeacherSettings()
    sft: SupervisedSettings = SupervisedSettings()
    distill: DistillSettings = DistillSettings()
    merge: MergeSettings = MergeSettings()
    eval: EvalSettings = EvalSettings()
    resources: ResourceSettings = ResourceSettings()
    checkpoints: CheckpointSettings = CheckpointSettings()
    log: LogSettings = LogSettings()

    @property
    def eval_max_tokens(self) -> int:
        return self.eval.max_tokens or self.sampling.max_tokens

    @property
    def least_group_size(self) -> int:
        """A teacher's signal needs no group."""
        return 1 if self.teacher.model or self.train.objective in BASELINE_FREE else 2

    def prompt_for(self, source: ProblemSource) -> PromptSettings:
        verifier = self.verifier_for(source)
        # An environment states its own task, and usually scores it too.
        request = verifier.request if verifier.chose("verifier") or not self.environment.factory else ""
        default = {"template": f"{{problem}}\n\n{request}".strip()}
        return PromptSettings(**default | self.prompt.model_dump() | source.prompt)

    def verifier_for(self, source: ProblemSource) -> VerifierSettings:
        shared = self.reward.verifier_only().model_dump()
        default = {"verifier": "gym"} if source.path.startswith(GYM) else {}
        tables = {
            name: shared[name] | given for name, given in source.reward.items() if _are_tables(given, shared.get(name))
        }
        return VerifierSettings(**default | shared | source.reward | tables)

    @model_validator(mode="before")
    @classmethod
    def _holds_no_secret(cls, given: object) -> object:
        refuse_secrets(given)
        return given

    @model_validator(mode="after")
    def _sources_and_functions_make_sense(self) -> Self:
        for source in (*self.data.train_sources(), *self.data.eval_sources()):
            for section, settings_for in (("reward", self.verifier_for), ("prompt", self.prompt_for)):
                with _explaining(f"{source.path}: {section}"):
                    settings_for(source)
            prompt = self.prompt_for(source)
            if prompt.prefill and self.environment.changed("agent", "controllers", "eval_controllers"):
                raise ValueError("prompt.prefill would begin every reply, so it cannot go with controllers or an agent")
            try:
                json.dumps(prompt.model_dump(), ensure_ascii=False).encode()
            except UnicodeEncodeError:
                raise ValueError("the prompt's settings hold bytes that are not valid Unicode") from None
            if (
                "vote" in (*self.environment.controllers, *self.environment.eval_controllers)
                and self.verifier_for(source).verifier == "code"
            ):
                raise ValueError("the controller vote compares final results, which programs do not have")
        for added in self.reward.functions:
            with _explaining("reward.functions"):
                self.reward.as_verifier(added)
        return self

    @model_validator(mode="before")
    @classmethod
    def _with_what_the_strategy_and_objective_need(cls, given: object) -> object:
        if not isinstance(given, dict) or not _are_tables(
            plan := given.get("plan", {}), train := given.get("train", {})
        ):
            return given
        if _are_tables(teacher := given.get("teacher", {}), reward := given.get("reward", {})) and teacher.get("model"):
            given = given | {"plan": (plan := _taught_plan(plan, train, teacher, reward) | plan)}
        if _are_tables(reward, data := given.get("data", {})) and reward.get("verifier") == "none":
            given = given | {"data": {"eval": [], **data}}
        if (strategy := STRATEGIES.get(str(plan.get("strategy")))) and strategy.imitates:
            return given | {"train": {"objective": "rft", **train}}
        return given | {"plan": {"cooling": 1, **plan}} if train.get("objective") in _ON_POLICY else given

    @model_validator(mode="after")
    def _has_something_to_learn_from(self) -> Self:
        teacher, reward = self.teacher, self.reward
        if teacher.server and self.sampling.temperature != 1:
            raise ValueError("teacher.server scores tokens at a temperature of 1, so sampling.temperature must be 1")
        unscored = [self.verifier_for(own).verifier == "none" for own in self.data.train_sources()]
        if any(unscored) and not (teacher.model or reward.functions):
            raise ValueError('reward.verifier="none" leaves nothing to learn from without teacher.model')
        if all(unscored) and (self.plan.profiles or self.plan.method.keeps_table):
            raise ValueError(f'plan.strategy="{self.plan.strategy}" needs a verifier, so set plan.strategy="grpo"')
        if source := next((own for own in self.data.eval_sources() if self.verifier_for(own).verifier == "none"), None):
            raise ValueError(
                f'the benchmark {source.path} needs a verifier. Give it reward = {{verifier = "…"}}, or remove it'
            )
        return self

    @model_validator(mode="after")
    def _makes_sense(self) -> Self:
        plan = self.plan
        if plan.method.imitates and self.train.objective != "rft":
            raise ValueError(
                f'plan.strategy="{plan.strategy}" imitates right answers, so it needs train.objective="rft"'
            )
        if self.train.objective in _ON_POLICY and plan.cools:
            raise ValueError(f'train.objective="{self.train.objective}" needs uncooled samples, so unset plan.cooling')
        if plan.table and not (plan.profiles or plan.is_users):
            raise ValueError(
                'plan.table only applies to plan.strategy="online" or "sgpo", or to a function of your own'
            )
        if plan.table and plan.reprofile:
            raise ValueError("plan.table stands in for the profile, so unset plan.reprofile")
        method = plan.method
        uniform = not (method.plans_by_bucket and plan.adaptive_groups)
        compares = method.resamples or method.keeps_table or self.least_group_size > 1
        if uniform and plan.group_size == 1 and compares:
            raise ValueError("plan.group_size=1 leaves a rollout nothing to be compared with, so nothing is learned")
        if (ablations := plan.changed(*ABLATIONS)) and not method.plans_by_bucket:
            raise ValueError(f'plan.{ablations[0]} only applies to plan.strategy="sgpo"')
        if (self.reward.overlong_tokens or 0) > self.sampling.max_tokens:
            raise ValueError("reward.overlong_tokens cannot be more than sampling.max_tokens")
        if self.train.continuous and self.train.lora_rank and self.resources.server:
            raise ValueError("resources.server cannot change an adapter in mid-answer, so unset train.continuous")
        shaping = [*self.reward.shaping(), *self.reward.changed("model")]
        if shaping and (name := self.train.objective) in ("rft", "pos_neg"):
            raise ValueError(
                f'reward.{shaping[0]} does not apply to train.objective="{name}", which reads only verdicts'
            )
        if self.eval.patience and not (self.eval.every and self.data.eval):
            raise ValueError("eval.patience needs eval.every, and held-out problems in data.eval")
        return self
