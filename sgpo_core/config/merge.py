"""Merging a tuned model with the one that it was tuned from."""

import re

from pydantic import Field, PositiveInt, field_validator

from sgpo_core.config.section import Section


class MergeSettings(Section):
    tuned: str | None = Field(default=None, min_length=1)
    """A model that was tuned from `model`. Unset: the recipe's final model, against the start of its last stage."""
    alpha: float | None = Field(default=None, ge=0)
    """The share of the tuning's change to keep; above 1 it extrapolates. Unset: the largest that keeps reasoning."""
    trace: str = r"<think>\s*(?!</think>)\S"
    """A regular expression that is found in the first tokens of an answer that reasons."""
    trace_share: float = Field(default=0.9, gt=0, le=1)
    """The share of the search's answers that must reason."""
    max_tokens: PositiveInt = 16
    """How far the search samples each answer."""

    @field_validator("trace")
    @classmethod
    def _compiles(cls, pattern: str) -> str:
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(f"this is no regular expression ({error})") from None
        return pattern
