"""Tells from its parameters how a user's reward function expects to be called."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from inspect import Parameter
from typing import Any, Literal

Convention = Literal["positional", "named", "trl", "verl"]
VERL_NAMES = ("data_source", "solution_str", "ground_truth", "extra_info")
_VERLS_FIRST = ["solution_str", "ground_truth"]
_BY_POSITION = ("the completion", "the gold", "the row's other columns")
# What these names get from a call by name.
_MEANINGS = {"completion": 0, "completions": 0, "solution_str": 0, "gold": 1, "ground_truth": 1, "columns": 2}
_NOT_BY_POSITION = ("question", "messages", "prompt", "prompts", "prompt_ids", "completion_ids", "finished", "prefill")


@dataclass(frozen=True)
class Signature:
    name: str
    function: Callable[..., Any]
    is_verifier: bool

    @cached_property
    def positions(self) -> int:
        """How many of the completion, the gold and the columns it takes by position, or 0."""
        counts = (3, 2) if self.is_verifier else (3, 2, 1)
        return next((count for count in counts if self._takes(count)), 0)

    @cached_property
    def convention(self) -> Convention:
        """A verifier that fits (completion, gold) gets those, whatever it calls them, unless it is TRL's or verl's."""
        names, is_free = self._parameters.keys(), not (self.is_verifier and self.positions)
        if "solution_str" in names and (is_free or self._is_verls()):
            return "verl"
        if "solution_strs" in names and (is_free or "data_sources" in names):
            return "trl"
        if "completion" not in names and names & {"completions", "prompts", "completion_ids"}:
            return "trl" if is_free or self._takes_any else "positional"
        if not names and self._takes_any and is_free:
            return "trl"
        return "named" if not self.positions or (is_free and "completion" in names) else "positional"

    def require_callable(self) -> None:
        if self.convention == "named" and not self._parameters.keys() & {"completion", "completion_ids"}:
            raise TypeError(f"{self} must take (completion, gold), or name `completion` or `completions`")

    def warning(self) -> str | None:
        """Where a parameter's name suggests something other than what its position gives it."""
        names = list(self._parameters)[: self.positions] if self.convention == "positional" else []
        for place, name in enumerate(names):
            if name in _NOT_BY_POSITION or _MEANINGS.get(name, place) != place:
                return (
                    f"{self} is called by position, so `{name}` gets {_BY_POSITION[place]}. "
                    "To have its arguments bound by name, begin its parameters with `*,`."
                )
        return None

    def bind(self, offered: Mapping[str, Any], rest: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """Its parameters take what they name of `offered`, and its **kwargs get `rest`."""
        # An optional second parameter is meant for the gold, and would keep its None without a word.
        optional_gold = {own.name for own in list(self._parameters.values())[1:2] if own.default is None}
        if missing := sorted((self._required() | optional_gold) - offered.keys()):
            raise TypeError(f"nothing is called {missing[0]!r}. It can ask for: {', '.join(offered)}")
        named = dict(rest if self._takes_any else {}) | {
            name: offered[name] for name in self._parameters if name in offered
        }
        in_order = [own for own in self._parameters.values() if own.kind is Parameter.POSITIONAL_ONLY]
        return [named.pop(own.name, own.default) for own in in_order], named

    @property
    def takes_verls_rest(self) -> bool:
        """It fits both (completion, gold) and verl's call, so it gets what each of them would give."""
        return self._takes_any and self._first_two == _VERLS_FIRST

    def __str__(self) -> str:
        return f"{self.name}({', '.join(self._parameters)})"

    @cached_property
    def _whole(self) -> inspect.Signature:
        return inspect.signature(self.function)

    @cached_property
    def _parameters(self) -> dict[str, Parameter]:
        gathering = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
        return {name: own for name, own in self._whole.parameters.items() if own.kind not in gathering}

    @cached_property
    def _takes_any(self) -> bool:
        return any(own.kind is Parameter.VAR_KEYWORD for own in self._whole.parameters.values())

    def _required(self) -> set[str]:
        return {name for name, own in self._parameters.items() if own.default is Parameter.empty}

    def _is_verls(self) -> bool:
        """It names verl's source, or is one of verl's inner scorers, whose third parameter is an option."""
        third = [own.default for own in self._parameters.values()][2:3]
        is_inner = self._first_two == _VERLS_FIRST and any(type(default) in (str, int, float) for default in third)
        return is_inner or {"data_source", "ground_truth"} <= self._parameters.keys()

    @property
    def _first_two(self) -> list[str]:
        return list(self._parameters)[:2]

    def _takes(self, count: int) -> bool:
        try:
            self._whole.bind(*range(count))
        except TypeError:
            return False
        return True
