"""A language model that scores answers by a rubric."""

from typing import Any

from pydantic import Field, JsonValue, NonNegativeInt, PositiveInt, field_validator

from sgpo_core.config.section import Section


class JudgeSettings(Section):
    url: str | None = Field(default=None, pattern=r"^https?://[^?#\s]+$")
    """The base address of an OpenAI-compatible API, which usually ends in `/v1`."""
    model: str | None = Field(default=None, min_length=1)
    """The judge's name at that address."""
    rubric: str | None = None
    """What the judge is asked. It may name `{completion}`, `{question}` and `{gold}`; other braces are plain text."""
    columns: tuple[str, ...] = ()
    """Further columns that the rubric may name."""
    scale: int = Field(default=1, ge=1, le=100)
    """The judge gives a whole number from 0 to this, and the score is its share of it."""
    reasons: bool = True
    """Whether the judge gives its reason before its score."""
    options: dict[str, JsonValue] = Field(default={"temperature": 0})
    """Further fields of each request. They replace the default, which is a temperature of 0."""
    key_variable: str | None = Field(default=None, min_length=1)
    """The environment variable that holds the API key. Unset: `OPENAI_API_KEY` for OpenAI, and no key for others."""
    concurrency: PositiveInt = 16
    """The most requests that are open at once."""
    retries: NonNegativeInt = 6
    """How often a request is sent again after a 429, a 5xx or a lost connection."""
    timeout_seconds: float = Field(default=120.0, gt=0)
    """Time allowed for one verdict, with its retries."""

    def identity(self) -> dict[str, Any]:
        """What decides a verdict. The address does not, since a server may move."""
        return self.model_dump(mode="json", include={"model", "rubric", "columns", "scale", "reasons", "options"})

    @field_validator("rubric")
    @classmethod
    def _shows_the_answer(cls, rubric: str | None) -> str | None:
        if rubric is not None and "{completion}" not in rubric:
            raise ValueError("the rubric must contain {completion}")
        return rubric
