"""How completions are graded and rewarded."""

from typing import Any, Literal, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from sgpo_core.config.section import Section

Extraction = Literal["boxed", "marked", "lenient"]
BUILT_IN_VERIFIERS = ("math", "choice")


class VerifierSettings(Section):
    verifier: str = "math"
    """Who judges: "math", "choice", or your own function as "module:function" or "file.py:function"."""
    extract: Extraction = "marked"
    """Where the answer is: the last box (boxed), else after a marker (marked), else the last number (lenient)."""
    grade_cut_off: bool = False
    """Whether a completion that ran into the token limit may still earn a reward."""
    timeout_seconds: float = Field(default=5.0, gt=0, le=3600)
    """Time allowed for one comparison, after which its worker is killed."""
    memory_mb: int = Field(default=1024, ge=64, le=2**20)
    """Memory that a grading worker may take beyond what it needs to start, in MiB (enforced on Linux)."""
    max_failure_share: float = Field(default=0.05, ge=0, le=1)
    """A stage stops when more than this share of its answers end in a time-out or an error."""

    @field_validator("verifier")
    @classmethod
    def _names_a_verifier(cls, verifier: str) -> str:
        source, _, function = verifier.rpartition(":")
        if verifier in BUILT_IN_VERIFIERS or (source and function.isidentifier()):
            return verifier
        raise ValueError(f'must be "math", "choice", "module:function" or "file.py:function", not {verifier!r}')


class RewardSettings(VerifierSettings):
    """Training's reward is a weighted sum. The profile and the scores count the verifier's verdicts alone."""

    verifier_weight: float = Field(default=1.0, ge=0)
    """What a right answer earns in training."""
    model: str | None = Field(default=None, min_length=1)
    """A reward model, as a folder or a hub name: a sequence classifier with one or two labels."""
    model_weight: float = 1.0
    """The weight of its score."""
    overlong_tokens: PositiveInt | None = None
    """DAPO's soft penalty rises from 0 to 1 over the last so many tokens before `sampling.max_tokens`."""
    overlong_weight: float = Field(default=1.0, gt=0)
    """The weight of that penalty."""
    length_weight: float = Field(default=0.0, ge=0)
    """A right answer loses this, times the share of `sampling.max_tokens` that it used."""
    length_by_ease: bool = False
    """Multiply the length penalty by the group's pass rate, so that it is strongest on easy problems."""

    def verifier_only(self) -> VerifierSettings:
        return VerifierSettings(**self.model_dump(include=set(VerifierSettings.model_fields)))

    def shaping(self) -> dict[str, Any]:
        """What differs from the plain verdict. The reward model counts by its content, not its name."""
        return self.model_dump(exclude={*VerifierSettings.model_fields, "model"}, exclude_defaults=True)

    @model_validator(mode="after")
    def _makes_sense(self) -> Self:
        needs = {"model_weight": "model", "overlong_weight": "overlong_tokens", "length_by_ease": "length_weight"}
        for name in self.changed(*needs):
            if not getattr(self, needs[name]):
                raise ValueError(f"reward.{name} needs reward.{needs[name]}")
        if self.model and not self.model_weight:
            raise ValueError("reward.model_weight=0 would run reward.model for nothing")
        if not (self.verifier_weight or self.model):
            raise ValueError("reward.verifier_weight=0 leaves nothing to earn without reward.model")
        if self.length_weight and self.length_weight >= self.verifier_weight:
            raise ValueError("reward.length_weight must be below reward.verifier_weight, or being wrong would pay")
        return self
