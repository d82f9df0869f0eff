"""Episodes of several turns."""

from typing import Any, Self

from pydantic import Field, PositiveInt, ValidationInfo, field_validator, model_validator

from sgpo_core.config.data import Texts
from sgpo_core.config.reward import require_function
from sgpo_core.config.section import Section

TOOLS = ("calculator", "python")
CONTROLLERS = ("direct", "vote", "revise")


def name_of(function: str) -> str:
    return function.rpartition(":")[2]


class EnvironmentSettings(Section):
    tools: Texts = ()
    """Functions that the model may call: `calculator`, `python`, or your own `file.py:name`."""
    factory: str | None = None
    """A class in TRL's form, as `file.py:Name`: `reset`, optionally `get_reward`, and further methods as tools."""
    controllers: Texts = ()
    """Functions that call the model in roles: `direct`, `vote`, `revise`, or your own. Each problem gets one."""
    eval_controllers: Texts = ()
    """Each benchmark is scored under each of these. By default, they are the `controllers`."""
    max_turns: PositiveInt = 8
    """How often the model may write in one conversation, and how often a controller may call it."""
    max_tool_tokens: int = Field(default=512, ge=8)
    """A tool's longer result loses its middle."""
    tool_timeout_seconds: float = Field(default=60.0, gt=0)
    """How long an episode waits for a tool, or for a method of its environment."""
    votes: int = Field(default=3, ge=2)
    """The answers that `vote` chooses among."""

    @property
    def has_episodes(self) -> bool:
        return bool(self.tools or self.factory or self.controllers or self.eval_controllers)

    @field_validator("tools", "controllers", "eval_controllers")
    @classmethod
    def _are_distinct_functions(cls, functions: tuple[str, ...], field: ValidationInfo) -> Any:
        names = [
            name_of(require_function(own, TOOLS if field.field_name == "tools" else CONTROLLERS)) for own in functions
        ]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(f"two of them are called {twice!r}")
        return functions

    @field_validator("factory")
    @classmethod
    def _names_a_class(cls, factory: str | None) -> str | None:
        return factory if factory is None else require_function(factory, ())

    @model_validator(mode="after")
    def _has_turns_enough(self) -> Self:
        for name, turns in (("vote", self.votes), ("revise", 3)):
            if name in (*self.controllers, *self.eval_controllers) and self.max_turns < turns:
                raise ValueError(f"the controller {name} takes {turns} turns, which is more than environment.max_turns")
        return self
