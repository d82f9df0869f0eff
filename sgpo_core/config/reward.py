"""How completions are graded."""

from typing import Literal

from pydantic import Field, field_validator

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
