"""Supervised fine-tuning, and distillation by it."""

from typing import Literal

from pydantic import Field, PositiveInt

from sgpo_core.config.data import Source, Text, TrainSource
from sgpo_core.config.section import Section


class SupervisedSettings(Section):
    before: Text | Source | None = None
    """Prompt and answer pairs for a warm start before profiling: a path, or a table as in `data.eval`."""
    after: Text | Source | None = None
    """Pairs for instruction tuning after reinforcement learning."""
    lr: float = Field(default=1e-5, gt=0)
    """AdamW's learning rate on pairs, in distillation too."""
    epochs: PositiveInt = 1
    """Passes over the pairs."""
    batch_pairs: PositiveInt = 32
    """Pairs per step."""
    lora_rank: PositiveInt | None = None
    """Train LoRA adapters of this rank on the pairs, and merge them."""

    def source(self, when: str) -> Source | None:
        named = getattr(self, when)
        return named and (TrainSource(path=named) if isinstance(named, str) else TrainSource(**dict(named)))


class DistillSettings(Section):
    student: str | None = Field(default=None, min_length=1)
    """The model to teach, which may have another tokenizer. Unset: a fresh copy of `model`."""
    teacher: Literal["trained", "base"] = "trained"
    """Learn from the recipe's final model, or from `model` as it is."""
    samples: PositiveInt = 8
    """The teacher's samples per problem."""
