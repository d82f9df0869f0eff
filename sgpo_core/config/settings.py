"""Everything that a recipe can set."""

from typing import TYPE_CHECKING, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from sgpo_core.config.data import DataSettings, PromptSettings
from sgpo_core.config.logging import LogSettings
from sgpo_core.config.resources import CheckpointSettings, ResourceSettings
from sgpo_core.config.reward import RewardSettings
from sgpo_core.config.section import Section
from sgpo_core.config.strategies import STRATEGIES, Strategy
from sgpo_core.config.supervised import DistillSettings, SupervisedSettings

if TYPE_CHECKING:
    StrategyName = str
else:
    StrategyName = Literal[*STRATEGIES]


class SamplingSettings(Section):
    max_tokens: PositiveInt = 1024
    """The longest answer, in profiling and training."""
    temperature: float = Field(default=1.0, gt=0)
    """In profiling and training. There is no top-p here, since it would bias the policy's ratio."""
    stop: tuple[str, ...] = ()
    """Tokens that end an answer, beside the model's own EOS tokens."""


class ProfileSettings(Section):
    samples: int = Field(default=8, ge=2)
    """Samples per problem."""
    seed: NonNegativeInt = 0
    """Apart from `seed`, so that runs with different seeds share a profile."""


class PlanSettings(Section):
    strategy: StrategyName = "sgpo"
    """`sgpo` plans from a profile; `grpo` is uniform; `dapo` refills batches; `adaptive` sizes groups as it goes."""
    group_size: PositiveInt = 8
    """Rollouts per problem, where the profile does not decide it. For `adaptive` the most, and 32 by default."""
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
    """The most batches that `dapo` samples for one step."""

    @model_validator(mode="before")
    @classmethod
    def _with_the_strategys_defaults(cls, given: object) -> object:
        if isinstance(given, dict) and (strategy := STRATEGIES.get(str(given.get("strategy")))):
            return {"group_size": strategy.group_size, **given}
        return given

    @property
    def method(self) -> Strategy:
        return STRATEGIES[self.strategy]

    @property
    def profiles(self) -> bool:
        return self.method.profiles


class TrainSettings(Section):
    objective: Literal["dapo", "grpo", "dr_grpo", "rloo", "gspo", "cispo", "m2po", "rft", "ppo"] = "dapo"
    """The loss."""
    lr: float = Field(default=1e-6, gt=0)
    """AdamW's learning rate."""
    batch_prompts: PositiveInt = 64
    """Problems per step."""
    max_steps: PositiveInt | None = None
    """Stop after this many steps in all."""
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
    """Optimizer steps on each batch of rollouts. Clipping acts from the second on."""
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
    eval: EvalSettings = EvalSettings()
    resources: ResourceSettings = ResourceSettings()
    checkpoints: CheckpointSettings = CheckpointSettings()
    log: LogSettings = LogSettings()

    @property
    def eval_max_tokens(self) -> int:
        return self.eval.max_tokens or self.sampling.max_tokens

    @model_validator(mode="after")
    def _makes_sense(self) -> Self:
        plan = self.plan
        uniform = not plan.profiles or not plan.adaptive_groups
        compares = plan.method.resamples or plan.method.tops_up or self.train.objective not in ("ppo", "rft")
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
        if shaping and self.train.objective == "rft":
            raise ValueError(f'reward.{shaping[0]} does not apply to train.objective="rft", which reads verdicts only')
        return self
