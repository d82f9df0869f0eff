"""Everything that a recipe can set."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePath
from typing import Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, ValidationError, field_validator, model_validator

from sgpo_core.config.data import GYM, DataSettings, ProblemSource, Texts
from sgpo_core.config.logging import LogSettings
from sgpo_core.config.merge import MergeSettings
from sgpo_core.config.prompt import GYM_TEMPLATE, PromptSettings
from sgpo_core.config.resources import CheckpointSettings, ResourceSettings
from sgpo_core.config.reward import RewardSettings, VerifierSettings
from sgpo_core.config.section import Section
from sgpo_core.config.strategies import STRATEGIES, USERS_CLASS, Strategy
from sgpo_core.config.supervised import DistillSettings, SupervisedSettings

ObjectiveName = Literal[
    "dapo", "grpo", "dr_grpo", "rloo", "gspo", "cispo", "m2po", "rft", "masked_grpo", "pos_neg", "ppo"
]
BASELINE_FREE = ("ppo", "rft", "pos_neg")
"""The objectives that do not compare a rollout with the rest of its group."""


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


class PlanSettings(Section):
    strategy: str = "sgpo"
    """`sgpo`, `frugal`, `grpo`, `dapo`, `adaptive`, `knapsack`, `greso`, or your own `file.py:name`."""
    group_size: PositiveInt = 8
    """Rollouts per problem, where no table decides it. By default 4 for `frugal`, and up to 32 for `adaptive`."""
    table: str | None = Field(default=None, min_length=1)
    """A difficulty table of your own, to plan from instead of a profile."""
    alpha: float = Field(default=0.1, ge=0, le=1)
    """The share of the unsolved problems that joins every phase."""
    threshold: float = Field(default=0.75, gt=0, le=1)
    """Problems with a higher pass rate are trivial, and dropped."""
    epochs: PositiveInt = 1
    """Passes over the plan."""
    redraw_unsolved: bool = False
    """Draw the unsolved problems anew for each phase, instead of once."""
    curriculum: bool = True
    """Ablation: false shuffles the phases into one."""
    adaptive_groups: bool = True
    """Ablation: false gives every problem `group_size` rollouts."""
    filter: bool = True
    """Ablation: false keeps every trivial problem (G = 2) and every unsolved one (G = 8)."""
    reprofile: bool = False
    """Ablation: profile again with the trained policy before each later epoch."""
    max_rounds: PositiveInt = 10
    """The most batches that `dapo` and `greso` sample for one step."""
    cooling: float = Field(default=0.7, gt=0, le=1)
    """`frugal`: it samples at this share of `sampling.temperature`."""
    profiled: NonNegativeInt = 32
    """`frugal`: the first so many problems are profiled, and trained on from those cached samples."""

    @field_validator("strategy")
    @classmethod
    def _is_a_strategy(cls, name: str) -> str:
        if name not in STRATEGIES and not re.fullmatch(r".+:[^\W\d]\w*", name):
            raise ValueError(
                f"plan.strategy = {name!r} is neither file.py:name nor one of {', '.join(map(repr, STRATEGIES))}"
            )
        return name

    @model_validator(mode="before")
    @classmethod
    def _with_the_strategys_defaults(cls, given: object) -> object:
        if isinstance(given, dict) and (strategy := STRATEGIES.get(str(given.get("strategy")))):
            return {"group_size": strategy.group_size, **given}
        return given

    @property
    def method(self) -> Strategy:
        """A user's strategy counts as uniform here, since only its code says whether it plans from a table."""
        return STRATEGIES.get(self.strategy, USERS_CLASS)

    @property
    def name(self) -> str:
        """The strategy's, without a folder, since reports get published."""
        return PurePath(self.strategy).name

    @property
    def is_users(self) -> bool:
        return self.strategy not in STRATEGIES

    @property
    def profiles(self) -> bool:
        return self.method.profiles


class TrainSettings(Section):
    objective: ObjectiveName = "dapo"
    """The loss."""
    lr: float = Field(default=1e-6, gt=0)
    """AdamW's learning rate."""
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the rate falls over the run, until the plan or a budget ends."""
    min_lr_ratio: float = Field(default=0.0, ge=0, lt=1)
    """The share of the rate that a falling schedule ends at."""
    batch_prompts: PositiveInt = 64
    """Problems per step."""
    max_steps: PositiveInt | None = None
    """Stop after this many steps in all."""
    max_flops: float | None = Field(default=None, gt=0)
    """Stop once profiling and training have executed this many FLOPs."""
    max_hours: float | None = Field(default=None, gt=0)
    """Stop once profiling and the training steps have taken this long."""
    max_staleness: NonNegativeInt = 0
    """How many updates a rollout's policy may lack. Above 0, several steps are sampled at once."""
    continuous: bool = False
    """Keep sampling through the updates, within `train.max_staleness`, and train on the groups that finish first."""
    warmup_steps: NonNegativeInt = 0
    """Steps over which the learning rate rises linearly."""
    weight_decay: float = Field(default=0.0, ge=0)
    """AdamW's weight decay."""
    max_grad_norm: float = Field(default=1.0, gt=0)
    """The gradient is scaled down to this norm."""
    clip_low: float | None = Field(default=None, gt=0, le=1)
    """How far the ratio may fall below 1. Unset: the objective's own."""
    clip_high: float | None = Field(default=None, gt=0)
    """How far the ratio may rise above 1. Unset: the objective's own."""
    second_moment: float | None = Field(default=None, gt=0)
    """`m2po`: the mean squared log-ratio to the sampler above which it clips. Unset: 0.04."""
    importance_cap: float = Field(default=2.0, ge=1)
    """The largest weight for a token that the learner finds likelier than the sampler did."""
    updates_per_batch: PositiveInt = 1
    """Passes over each batch of rollouts. Clipping acts from the second optimizer step on."""
    mini_batches: PositiveInt = 1
    """Parts into which a pass splits the batch's groups, with one optimizer step for each."""
    kl: float = Field(default=0.0, ge=0)
    """Weight of the KL term to the starting policy, which is loaded only if this is above 0."""
    entropy: float = Field(default=0.0, ge=0)
    """Weight of the entropy bonus."""
    lora_rank: PositiveInt | None = None
    """Train LoRA adapters of this rank instead of all weights."""
    lora_alpha: float = Field(default=32.0, gt=0)
    """LoRA's scale is this over the rank."""
    critic: str | None = None
    """`ppo`: a separate model, with the policy's tokenizer, to start the critic from. Unset: a head on the policy."""
    critic_lr: float | None = Field(default=None, gt=0)
    """`ppo`: the learning rate of the value head and a separate critic. Unset: ten times `train.lr`."""
    gae_lambda: float = Field(default=0.95, ge=0, le=1)
    """`ppo`: the decay of generalised advantage estimation."""
    value_weight: float = Field(default=0.5, gt=0)
    """`ppo`: the weight of the value loss."""
    value_clip: float = Field(default=0.2, gt=0)
    """`ppo`: how far a value may move within one batch."""

    @property
    def least_group_size(self) -> int:
        return 1 if self.objective in BASELINE_FREE else 2

    @model_validator(mode="after")
    def _makes_sense(self) -> Self:
        unused = self.changed("critic", "critic_lr", "gae_lambda", "value_weight", "value_clip")
        if self.objective != "ppo" and unused:
            raise ValueError(f'train.{unused[0]} only applies to train.objective="ppo"')
        if self.objective == "rft" and (unused := self.changed("clip_low", "clip_high")):
            raise ValueError(f'train.{unused[0]} does not apply to train.objective="rft", which has no ratio')
        if self.objective == "m2po" and (unused := self.changed("clip_low", "clip_high")):
            raise ValueError(f'train.{unused[0]} does not apply to train.objective="m2po"; set train.second_moment')
        if self.objective != "m2po" and self.second_moment:
            raise ValueError('train.second_moment only applies to train.objective="m2po"')
        if self.continuous and not self.max_staleness:
            raise ValueError("train.continuous needs train.max_staleness above 0, such as 8")
        if self.min_lr_ratio and self.lr_schedule == "constant":
            raise ValueError('train.min_lr_ratio needs train.lr_schedule="linear" or "cosine"')
        if self.mini_batches > self.batch_prompts:
            raise ValueError("train.mini_batches cannot be more than train.batch_prompts, since groups stay whole")
        if self.lora_rank is None and self.changed("lora_alpha"):
            raise ValueError("train.lora_alpha needs train.lora_rank")
        return self


class EvalSettings(Section):
    samples: PositiveInt = 16
    """Samples per problem: the k of avg@k."""
    limit: PositiveInt | None = None
    """Evaluate on at most this many problems of each benchmark."""
    max_tokens: PositiveInt | None = None
    """The longest answer. Unset: `sampling.max_tokens`."""
    temperature: float = Field(default=1.0, gt=0)
    """The temperature."""
    top_p: float = Field(default=0.7, gt=0, le=1)
    """The share of the probability that is sampled from."""
    seed: NonNegativeInt = 0
    """Apart from `seed`, so that runs share the base model's scores."""
    every: PositiveInt | None = None
    """Also evaluate after every so many training steps."""
    patience: PositiveInt | None = None
    """Stop training after this many evaluations in a row without a new best mean score."""


class Settings(Section):
    model: str = Field(default="HuggingFaceTB/SmolLM2-135M-Instruct", min_length=1)
    """A folder, or a name on the Hugging Face hub with an optional `@revision`."""
    trust_remote_code: bool = False
    """Allow a model to run its own code."""
    seed: NonNegativeInt = 0
    """Governs the plan and training."""
    data: DataSettings = DataSettings()
    prompt: PromptSettings = PromptSettings()
    sampling: SamplingSettings = SamplingSettings()
    reward: RewardSettings = RewardSettings()
    profile: ProfileSettings = ProfileSettings()
    plan: PlanSettings = PlanSettings()
    train: TrainSettings = TrainSettings()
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

    def prompt_for(self, source: ProblemSource) -> PromptSettings:
        """A generated task has answers of several lines, which a box cannot hold."""
        own = {"template": GYM_TEMPLATE} if source.path.startswith(GYM) and not self.prompt.changed("template") else {}
        return PromptSettings(**self.prompt.model_dump() | own | source.prompt)

    def verifier_for(self, source: ProblemSource) -> VerifierSettings:
        shared = self.reward.verifier_only().model_dump()
        own = {"verifier": "gym"} if source.path.startswith(GYM) and not self.reward.changed("verifier") else {}
        tables = {
            name: shared[name] | given for name, given in source.reward.items() if _are_tables(given, shared.get(name))
        }
        return VerifierSettings(**shared | own | source.reward | tables)

    @model_validator(mode="after")
    def _sources_and_functions_make_sense(self) -> Self:
        for source in (*self.data.train_sources(), *self.data.eval_sources()):
            for section, settings_for in (("prompt", self.prompt_for), ("reward", self.verifier_for)):
                with _explaining(f"{source.path}: {section}"):
                    settings_for(source)
        for added in self.reward.functions:
            with _explaining("reward.functions"):
                self.reward.as_verifier(added)
        return self

    @model_validator(mode="before")
    @classmethod
    def _with_the_strategys_objective(cls, given: object) -> object:
        if isinstance(given, dict) and isinstance(plan := given.get("plan"), dict):
            strategy, train = STRATEGIES.get(str(plan.get("strategy"))), given.get("train", {})
            if strategy and strategy.imitates and isinstance(train, dict):
                return given | {"train": {"objective": "rft", **train}}
        return given

    @model_validator(mode="after")
    def _makes_sense(self) -> Self:
        plan = self.plan
        if plan.method.imitates and self.train.objective != "rft":
            raise ValueError(
                f'plan.strategy="{plan.strategy}" imitates right answers, so it needs train.objective="rft"'
            )
        if plan.table and not (plan.profiles or plan.is_users):
            raise ValueError('plan.table only applies to plan.strategy="sgpo", or to a function of your own')
        if plan.table and plan.reprofile:
            raise ValueError("plan.table stands in for the profile, so unset plan.reprofile")
        uniform = not plan.profiles or not plan.adaptive_groups
        compares = plan.method.resamples or plan.method.tops_up or self.train.objective not in BASELINE_FREE
        if uniform and plan.group_size == 1 and compares:
            raise ValueError("plan.group_size=1 leaves a rollout nothing to be compared with, so nothing is learned")
        ablations = plan.changed("redraw_unsolved", "curriculum", "adaptive_groups", "filter", "reprofile")
        if ablations and not plan.profiles:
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
