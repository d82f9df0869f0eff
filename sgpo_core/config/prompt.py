"""How a problem becomes a prompt."""

from typing import Any, Self

from pydantic import Field, JsonValue, field_validator, model_validator

from sgpo_core.config.data import Text, Texts
from sgpo_core.config.section import Following, Section

BOX_REQUEST = "Please reason step by step, and put your final answer within \\boxed{}."
TAG_REQUEST = "Reason step by step, and then write only the final answer between <answer> and </answer>."
_RENDERING = {"conversation", "messages", "tools", "tokenize", "add_generation_prompt", "continue_final_message"}


class WorkedExample(Section):
    problem: Text
    answer: Text


class PromptSettings(Following):
    """What the model is asked."""

    follows = ("template",)

    template: str = f"{{problem}}\n\n{BOX_REQUEST}"
    """The user's message, with `{problem}` for the problem. Unset: it asks only for what a built-in verifier reads."""
    columns: Texts = ()
    """The columns that the template may name in braces too. It then needs no `{problem}`."""
    system: str | None = None
    """The system message. By default, the row's own or else the chat template's."""
    examples: tuple[WorkedExample, ...] | None = None
    """Few-shot examples, each a table of `problem` and `answer`. They come before the problem, as earlier turns."""
    prefill: str | None = None
    """The beginning of the model's answer, which it continues."""
    template_args: dict[str, JsonValue] = Field(default_factory=dict)
    """Variables of the model's chat template, as in `{enable_thinking = false}`."""

    def identity(self) -> dict[str, Any]:
        """For keys, which lack the settings that are not in use."""
        dumped = self.model_dump(mode="json", exclude_none=True) | {"template": self.template}
        return {name: value for name, value in dumped.items() if value or name in ("system", "examples")}

    @field_validator("template")
    @classmethod
    def _has_no_backspace(cls, template: str) -> str:
        if "\boxed" in template:
            raise ValueError(r"\boxed was read as a backspace: in TOML, write it in 'single quotes' or as \\boxed")
        return template

    @model_validator(mode="after")
    def _holds_the_problem(self) -> Self:
        if not self.columns and "{problem}" not in self.template:
            raise ValueError("prompt.template must contain {problem}, or name the columns in prompt.columns")
        if unused := [name for name in self.columns if f"{{{name}}}" not in self.template]:
            raise ValueError(f"prompt.columns has {unused[0]!r}, but prompt.template does not contain {{{unused[0]}}}")
        if taken := _RENDERING.intersection(self.template_args):
            raise ValueError(f"prompt.template_args cannot hold {min(taken)}, which is no variable of a chat template")
        return self
