"""The tools, the environment and the controllers of a run, as it found them."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from sgpo_core.config.environment import CONTROLLERS, TOOLS, EnvironmentSettings, name_of
from sgpo_core.config.reward import VerifierSettings
from sgpo_core.episodes import controllers
from sgpo_core.episodes.calculator import calculator
from sgpo_core.episodes.controllers import Controller
from sgpo_core.episodes.python_tool import python_tool
from sgpo_core.episodes.tools import Function, methods_of, schema_of
from sgpo_core.errors import InputError, SgpoError
from sgpo_core.plugins import UserFunction
from sgpo_core.rewards.users_function import describe

# Raise it when the same settings must give other episodes, as after a change to a built-in tool or controller.
_VERSION = 2
_SETTINGS = ("tools", "factory", "controllers", "eval_controllers")


@dataclass(frozen=True, eq=False)
class EnvironmentSpec:
    settings: EnvironmentSettings = field(default_factory=EnvironmentSettings)
    sandbox: VerifierSettings = field(default_factory=VerifierSettings)
    """The limits of the tool `python`."""
    users: Mapping[str, UserFunction] = field(default_factory=dict)
    """By their names in the settings."""

    @classmethod
    def find(cls, settings: EnvironmentSettings, sandbox: VerifierSettings) -> "EnvironmentSpec":
        named = {setting: getattr(settings, setting) for setting in _SETTINGS} | {"factory": [settings.factory]}
        users = {
            own: UserFunction.find(own, f"environment.{setting}")
            for setting, functions in named.items()
            for own in functions
            if own not in (None, *TOOLS, *CONTROLLERS)
        }
        return cls(settings, sandbox, users)

    def prompt_identity(self) -> list[Any]:
        """Of what decides the tools that a prompt lists."""
        return [self._identity(own) for own in (*self.settings.tools, self.settings.factory) if own]

    def identity(self, controllers: tuple[str, ...]) -> dict[str, Any]:
        """For keys. One question with one answer adds nothing to them."""
        settings, tools = self.settings, self.prompt_identity()
        if not tools and set(controllers) <= {"direct"}:
            return {}
        own = {"version": _VERSION, "max_turns": settings.max_turns, "controllers": [*map(self._identity, controllers)]}
        if tools:
            own |= {"tools": tools, **settings.model_dump(include={"max_tool_tokens", "tool_timeout_seconds"})}
        own |= {"votes": settings.votes} if "vote" in controllers else {}
        return {"environment": own | ({"sandbox": self.sandbox.sandbox_identity()} if self.runs_programs else {})}

    @property
    def runs_programs(self) -> bool:
        return "python" in self.settings.tools

    @cached_property
    def tools(self) -> dict[str, Function]:
        """Beside the environment's methods."""
        built_in: dict[str, Function] = {"calculator": calculator, "python": python_tool(self.sandbox)}
        return {name_of(own): built_in.get(own) or self._load(own) for own in self.settings.tools}

    @cached_property
    def factory(self) -> Function | None:
        return self._load(self.settings.factory) if self.settings.factory else None

    @cached_property
    def schemas(self) -> list[dict[str, Any]]:
        methods = methods_of(self._example) if self.factory else {}
        if both := methods.keys() & self.tools.keys():
            raise InputError(f"Both environment.tools and environment.factory have a tool called {min(both)}.")
        return [schema_of(name, function) for name, function in (self.tools | methods).items()]

    @property
    def gives_reward(self) -> bool:
        return bool(self.factory) and hasattr(self._example, "get_reward")

    def controller(self, named: str) -> Controller:
        own: Controller = getattr(controllers, named) if named in CONTROLLERS else self._load(named)
        own = partial(controllers.vote, votes=self.settings.votes) if named == "vote" else own
        with suppress(TypeError):
            inspect.signature(own).bind(None, "")
            if inspect.iscoroutinefunction(own):
                return own
        raise InputError(f"The controller {named} must be `async def {name_of(named)}(generate, problem)`.")

    def require_unchanged(self) -> None:
        for named, function in self.users.items():
            with suppress(InputError):
                if function.is_unchanged():
                    continue
            raise SgpoError(
                f"{named} changed during the run, so nothing more is stored. "
                "Restore it to resume, or run the same command to use it as it is now."
            )

    @cached_property
    def _example(self) -> object:
        assert self.factory is not None
        try:
            example = self.factory()
        except Exception as error:
            raise InputError(f"environment.factory: {self.settings.factory}() failed: {describe(error)}") from error
        if not callable(getattr(example, "reset", None)):
            raise InputError(f"environment.factory: {self.settings.factory} needs a method `reset(self, **row)`.")
        return example

    @cached_property
    def _modules(self) -> dict[str, object]:
        """Each file is run once, so that its functions share its state."""
        return {}

    def _load(self, named: str) -> Any:
        function = self.users[named]
        try:
            if function.file not in self._modules:
                self._modules[function.file] = function.load_module()
            loaded = getattr(self._modules[function.file], function.name)
        except (Exception, SystemExit) as error:
            raise InputError(f"environment: cannot load {named}: {describe(error)}") from error
        if not callable(loaded):
            raise InputError(f"environment: {named} cannot be called.")
        return loaded

    def _identity(self, named: str) -> Any:
        return [self.users[named].name, self.users[named].digest] if named in self.users else named
