"""The update, its schedule and its budgets."""

from typing import Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from sgpo_core.config.section import Section

ObjectiveName = Literal[
    "dapo", "grpo", "dr_grpo", "rloo", "gspo", "cispo", "m2po", "rft", "masked_grpo", "pos_neg", "ppo"
]
BASELINE_FREE = ("ppo", "rft", "pos_neg")
"""The objectives that do not compare a rollout with the rest of its group."""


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
    """Stop once profiling and training have executed this many FLOPs, not counting rejected drafts."""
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
