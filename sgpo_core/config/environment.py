"""Episodes of several turns."""

import shlex
from collections.abc import Iterator
from typing import Any, Self

from pydantic import Field, PositiveInt, ValidationInfo, field_validator, model_validator

from sgpo_core.config.data import Texts, as_tuple
from sgpo_core.config.reward import require_function
from sgpo_core.config.section import Section

TOOLS = ("calculator", "python")
CONTROLLERS = ("direct", "vote", "revise")
_OF_OUR_OWN_EPISODES = ("tools", "mcp", "factory", "controllers", "eval_controllers")


def name_of(function: str) -> str:
    return function.rpartition(":")[2]


def is_address(named: str) -> bool:
    return named.startswith(("http://", "https://"))


class EnvironmentSettings(Section):
    agent: str | None = None
    """Your `file.py:name(base_url, api_key, row)`, which calls the policy as an OpenAI model for each episode."""
    max_agents: PositiveInt | None = None
    """The agents that run at once, each in a process of its own. Unset: 32 for each core."""
    tools: Texts = ()
    """Functions that the model may call: `calculator`, `python`, or your own `file.py:name`."""
    mcp: Texts = ()
    """MCP servers whose tools the model may call, each as its URL or as the command that starts it."""
    factory: str | None = None
    """A class with `reset`, as `file.py:Name`, that has either `step` or tools. Or the URL of an OpenEnv server."""
    controllers: Texts = ()
    """Functions that call the model in roles: `direct`, `vote`, `revise`, or your own. Each problem gets one."""
    eval_controllers: Texts = ()
    """Each benchmark is scored under each of these. By default, they are the `controllers`."""
    max_turns: PositiveInt = 8
    """How often the model may write in one conversation, and how often a controller or an agent may call it."""
    max_tool_tokens: int = Field(default=512, ge=8)
    """A tool's longer result loses its middle."""
    tool_timeout_seconds: float = Field(default=60.0, gt=0)
    """How long an episode waits for a tool, for a method of its environment, or for its agent's next call."""
    votes: int = Field(default=3, ge=2)
    """The answers that `vote` chooses among."""

    @property
    def has_episodes(self) -> bool:
        return bool(self.changed("agent", *_OF_OUR_OWN_EPISODES))

    @property
    def may_score(self) -> bool:
        """Whether the user's code may give the reward, so that rows need no gold."""
        return bool(self.agent or self.factory)

    def users_functions(self) -> Iterator[tuple[str, str]]:
        """Each after its setting."""
        for setting in ("agent", "tools", "factory", "controllers", "eval_controllers"):
            for named in as_tuple(getattr(self, setting) or ()):
                if named not in (*TOOLS, *CONTROLLERS) and not is_address(named):
                    yield setting, named

    @field_validator("tools", "controllers", "eval_controllers")
    @classmethod
    def _are_distinct_functions(cls, functions: tuple[str, ...], field: ValidationInfo) -> Any:
        names = [
            name_of(require_function(own, TOOLS if field.field_name == "tools" else CONTROLLERS)) for own in functions
        ]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(f"two of them are called {twice!r}")
        return functions

    @field_validator("agent", "factory")
    @classmethod
    def _names_code(cls, named: str | None, field: ValidationInfo) -> str | None:
        is_served = field.field_name == "factory" and is_address(named or "")
        return named if named is None or is_served else require_function(named, ())

    @field_validator("mcp")
    @classmethod
    def _are_commands(cls, servers: tuple[str, ...]) -> tuple[str, ...]:
        if not all(map(shlex.split, servers)):
            raise ValueError("a server is a URL or a command, and one is empty")
        return servers

    @model_validator(mode="after")
    def _has_one_leader(self) -> Self:
        if self.agent and (unused := self.changed(*_OF_OUR_OWN_EPISODES)):
            raise ValueError(f"environment.{unused[0]} does not apply to environment.agent, which runs its own episode")
        if self.max_agents and not self.agent:
            raise ValueError("environment.max_agents needs environment.agent")
        return self

    @model_validator(mode="after")
    def _has_turns_enough(self) -> Self:
        for name, turns in (("vote", self.votes), ("revise", 3)):
            if name in (*self.controllers, *self.eval_controllers) and self.max_turns < turns:
                raise ValueError(f"the controller {name} takes {turns} turns, which is more than environment.max_turns")
        return self
