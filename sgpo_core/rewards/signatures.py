"""Tells from its parameters how a user's reward function is called."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from inspect import Parameter
from typing import Any, Literal

Convention = Literal["positional", "named", "batched", "verl"]
_BATCHES = {"completions", "prompts", "completion_ids", "solution_strs"}
_BY_POSITION = ("the completion", "the gold", "the row's other columns")
# The position that a name suggests. None is for what only a call by name gives.
_MEANINGS = {"completion": 0, "completions": 0, "solution_str": 0, "gold": 1, "ground_truth": 1, "columns": 2} | (
    dict.fromkeys(["question", "messages", "prompt", "prompts", "prompt_ids", "completion_ids", "finished", "prefill"])
)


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
        """A verifier that fits (completion, gold) gets those, unless it is clearly TRL's or verl's."""
        names, fits = self._parameters.keys(), self.is_verifier and bool(self.positions)
        if "solution_str" in names and not (fits and ("ground_truth" not in names or len(self._whole.parameters) == 2)):
            return "verl"
        takes_lists = "completion" not in names and bool(names & _BATCHES or (self._takes_any and not (names or fits)))
        if takes_lists and (self._takes_any or "data_sources" in names or not fits):
            return "batched"
        return "positional" if fits or (self.positions and "completion" not in names) else "named"

    def require_callable(self) -> None:
        if self.convention == "named" and not self._parameters.keys() & {"completion", "completion_ids"}:
            raise TypeError(f"{self} must take (completion, gold), or name `completion` or `completions`")
        for place, name in enumerate(list(self._parameters)[: self.positions * (self.convention == "positional")]):
            if _MEANINGS.get(name, place) != place:
                raise TypeError(
                    f"{self} would be called by position, so `{name}` would get {_BY_POSITION[place]}. "
                    "Rename it, or begin the parameters with `*,` to have them bound by name"
                )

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

    def _takes(self, count: int) -> bool:
        try:
            self._whole.bind(*range(count))
        except TypeError:
            return False
        return True
