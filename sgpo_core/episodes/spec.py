"""The tools, the environment, the controllers and the agent of a run, as it found them."""

import inspect
import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, ExitStack, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from sgpo_core.config.environment import CONTROLLERS, EnvironmentSettings, is_address, name_of
from sgpo_core.config.reward import VerifierSettings
from sgpo_core.episodes import controllers
from sgpo_core.episodes.calculator import calculator
from sgpo_core.episodes.controllers import Controller, takes_the_row, with_the_row
from sgpo_core.episodes.python_tool import python_tool
from sgpo_core.episodes.stepping import Session, instance_of, step_through
from sgpo_core.episodes.threads import portal
from sgpo_core.episodes.toolbox import Kit
from sgpo_core.episodes.tools import Function, methods_of, schema_of
from sgpo_core.errors import InputError, SgpoError
from sgpo_core.plugins import UserFunction
from sgpo_core.rewards.users_function import describe
from sgpo_core.store.digests import file_digest

if TYPE_CHECKING:
    from sgpo_core.episodes.mcp_tools import McpTool

# Raise it when the same settings must give other episodes, as after a change to a built-in tool or controller.
_VERSION = 2
_SCRIPTS = (".py", ".js", ".mjs", ".cjs", ".ts", ".sh")
T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class EnvironmentSpec:
    settings: EnvironmentSettings = field(default_factory=EnvironmentSettings)
    sandbox: VerifierSettings = field(default_factory=VerifierSettings)
    """With the limits of the tool `python`."""
    temperature: float = 1.0
    """The one that an agent may ask for."""
    users: Mapping[str, UserFunction] = field(default_factory=dict)
    """By their names in the settings."""
    servers: Sequence[list[str]] = ()
    """What identifies each of `environment.mcp`."""
    _started: ExitStack = field(default_factory=ExitStack)

    @classmethod
    def find(cls, settings: EnvironmentSettings, sandbox: VerifierSettings, temperature: float = 1.0) -> Self:
        users = {own: UserFunction.find(own, f"environment.{setting}") for setting, own in settings.users_functions()}
        return cls(settings, sandbox, temperature, users, [*map(_server_identity, settings.mcp)])

    def close(self) -> None:
        """Ends its MCP servers and its agent. They start again when they are next needed."""
        for name in ("kit", "_agent"):
            vars(self).pop(name, None)
        self._started.close()

    def prompt_identity(self) -> list[Any]:
        """Of what decides the tools that a prompt lists, and how much of a row a sample depends on."""
        own = [self._identity(own) for own in (*self.settings.tools, self.settings.factory) if own]
        own += [[*self.servers, self.schemas]] if self.settings.mcp else []
        return own + ["rows"] * self.reads_rows

    def identity(self, controllers: tuple[str, ...]) -> dict[str, Any]:
        """For keys. One question with one answer adds nothing to them."""
        settings, tools = self.settings, self.prompt_identity()
        if not tools and set(controllers) <= {"direct"}:
            return {}
        own = {"version": _VERSION, "max_turns": settings.max_turns, "controllers": [*map(self._identity, controllers)]}
        if tools:
            own |= {"tools": tools, **settings.model_dump(include={"max_tool_tokens", "tool_timeout_seconds"})}
        own |= {"agent": self._identity(settings.agent)} if settings.agent else {}
        own |= {"votes": settings.votes} if "vote" in controllers else {}
        return {"environment": own | ({"sandbox": self.sandbox.sandbox_identity()} if self.runs_programs else {})}

    @property
    def runs_programs(self) -> bool:
        return "python" in self.settings.tools

    @property
    def reads_rows(self) -> bool:
        """Whether an agent or a controller gets them."""
        named = (own for own in (*self.settings.controllers, *self.settings.eval_controllers) if own in self.users)
        return bool(self.settings.agent) or any(takes_the_row(self._load(own)) for own in named)

    @cached_property
    def kit(self) -> Kit:
        built_in: dict[str, Function] = {"calculator": calculator, "python": python_tool(self.sandbox)}
        own = [(name_of(named), built_in.get(named) or self._load(named)) for named in self.settings.tools]
        factory = self._load(self.settings.factory) if self.settings.factory and not self._steps else None
        methods = methods_of(self._example) if factory else {}
        served = [tool for server in self.settings.mcp for tool in self._tools_at(server)]
        schemas = [schema_of(*each) for each in (*own, *methods.items())] + [tool.schema for tool in served]
        names = [schema["function"]["name"] for schema in schemas]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise InputError(
                f"Two tools of environment.tools, environment.factory and environment.mcp are called {twice}."
            )
        return Kit(dict(own) | {tool.schema["function"]["name"]: tool for tool in served}, factory, schemas)

    @property
    def schemas(self) -> Sequence[dict[str, Any]]:
        return self.kit.schemas

    @property
    def gives_reward(self) -> bool:
        return self._steps or (bool(self.settings.factory) and hasattr(self._example, "get_reward"))

    def controller(self, named: str) -> Controller:
        if self.settings.agent:
            return self._agent
        if self._steps:
            return partial(step_through, opened=self._sessions)
        own: Controller = getattr(controllers, named) if named in CONTROLLERS else self._load(named)
        own = partial(controllers.vote, votes=self.settings.votes) if named == "vote" else own
        with suppress(TypeError):
            inspect.signature(with_the_row(own, {})).bind(None, "")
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

    @property
    def _steps(self) -> bool:
        """Whether the factory replies to plain text. In TRL's form, `step` is a tool like any other."""
        if not (factory := self.settings.factory):
            return False
        if is_address(factory):
            return True
        is_graded = self.sandbox.chose("verifier") and self.sandbox.verifier != "environment"
        if is_graded or hasattr(self._example, "get_reward") or not (step := getattr(self._example, "step", None)):
            return False
        return inspect.signature(step).return_annotation not in (str, "str")

    @cached_property
    def _sessions(self) -> Callable[[], AbstractAsyncContextManager[Session]]:
        factory, seconds = str(self.settings.factory), self.settings.tool_timeout_seconds
        if self.settings.controllers or self.settings.eval_controllers:
            raise InputError("An environment with `step` leads its episodes itself, so it takes no controllers.")
        if not is_address(factory):
            return partial(instance_of, self._load(factory), seconds)
        from sgpo_core.episodes.openenv import OpenEnvServer

        return OpenEnvServer(factory, seconds).session

    @cached_property
    def _agent(self) -> Controller:
        from sgpo_core.episodes.agent import running

        return self._start(running(self.users[str(self.settings.agent)], self.settings, self.temperature)).play

    def _tools_at(self, server: str) -> "list[McpTool]":
        if not find_spec("mcp"):
            raise InputError("environment.mcp needs the package mcp. In the sgpo checkout, run: pip install '.[mcp]'")
        from sgpo_core.episodes.mcp_tools import tools_at

        try:
            return self._start(tools_at(server, self.settings.tool_timeout_seconds))
        except Exception as error:
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            raise InputError(f"environment.mcp: {server} gave no tools ({type(error).__name__}: {error}).") from None

    def _start(self, service: AbstractAsyncContextManager[T]) -> T:
        return self._started.enter_context(portal().wrap_async_context_manager(service))

    @cached_property
    def _example(self) -> object:
        factory = self._load(str(self.settings.factory))
        try:
            example = factory()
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


def _server_identity(server: str) -> list[str]:
    """Its words, with a digest for each that names a script or a local module. Other files may be its own state."""

    def described(word: str) -> str:
        files = (own for own in (word, f"{word.replace('.', '/')}.py") if own.endswith(_SCRIPTS))
        return next((file_digest(Path(own)) for own in files if os.path.isfile(own)), word)  # noqa: PTH113

    if is_address(server):
        return [server]
    program, *words = map(described, shlex.split(server))
    return [Path(program).name, *words]
