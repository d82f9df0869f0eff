"""On-policy distillation."""

from typing import Literal, Self

from pydantic import Field, model_validator

from sgpo_core.config.resources import ServerUrl
from sgpo_core.config.section import Section


class TeacherSettings(Section):
    model: str | None = Field(default=None, min_length=1)
    """A model with the policy's tokenizer, which scores the policy's tokens: a folder, a hub name or a run's name."""
    problems: Literal["unsolved", "all"] = "all"
    """Teach every answer, or only the groups in which none succeeds."""
    weight: float = Field(default=1.0, gt=0)
    """The weight of the teacher's term, beside the rewards' advantage."""
    server: ServerUrl | None = None
    """The URL of a vLLM server that holds the teacher. Unset: it runs on the learner's devices."""

    @model_validator(mode="after")
    def _has_a_model(self) -> Self:
        if not self.model and (unused := self.changed("problems", "weight", "server")):
            raise ValueError(f"teacher.{unused[0]} needs teacher.model")
        return self
