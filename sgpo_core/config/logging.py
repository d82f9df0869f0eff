"""What a run records beside its results. None of this is part of a cache key."""

from typing import Self

from pydantic import Field, NonNegativeInt, model_validator

from sgpo_core.config.section import Section


class LogSettings(Section):
    rollout_groups: NonNegativeInt | None = None
    """Keep the rollouts of only so many problems of each step, for `sgpo rollouts`. Unset: of all."""
    tensorboard: str | None = Field(default=None, min_length=1)
    """A folder for TensorBoard's event files, with a subfolder for each run."""
    wandb: str | None = Field(default=None, min_length=1)
    """A Weights & Biases project to send settings, steps and scores to."""
    wandb_offline: bool = False
    """Write W&B's files under the store, for `wandb sync`, and send nothing."""

    @model_validator(mode="after")
    def _makes_sense(self) -> Self:
        if self.wandb is None and self.wandb_offline:
            raise ValueError("log.wandb_offline needs log.wandb, the project's name")
        if self.tensorboard in ("true", "false") or self.wandb in ("true", "false"):
            raise ValueError("log.tensorboard takes a folder and log.wandb a project's name; `none` turns either off")
        if "://" in (self.tensorboard or ""):
            raise ValueError("log.tensorboard must be a local folder")
        return self
